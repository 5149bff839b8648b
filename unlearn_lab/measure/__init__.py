"""What is measured at a checkpoint, through the store, and the summaries of a phase."""
