"""One job: its checked inputs, its splits, its forget set and its training stages."""
