"""Finished work, kept under keys made from all that determines it. docs/store.md gives the format."""
