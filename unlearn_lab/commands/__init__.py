"""The commands beside a sweep, one a file."""
