"""A job's folder: writing it, and loading many. docs/results.md gives the format."""
