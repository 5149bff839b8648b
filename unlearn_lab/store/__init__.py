"""The store keeps finished work, under keys that hash all that determines it. docs/store.md gives the format."""
