"""From a command line to its jobs: composing them, checking them and launching them."""
