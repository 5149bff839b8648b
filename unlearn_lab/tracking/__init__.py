"""The Weights & Biases (W&B) run and workspace, which mirror the local results."""
