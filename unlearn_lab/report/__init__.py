"""The report's tables, figures and page. They are made from result tables only."""
