"""The tests behind the verdict, one in each file. docs/extending.md shows how to add one."""
