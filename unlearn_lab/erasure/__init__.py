"""The parts of the `erase` command: from a file of requests to a retrained model and its record."""
