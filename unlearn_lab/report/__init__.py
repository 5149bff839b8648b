"""Views of result tables."""
