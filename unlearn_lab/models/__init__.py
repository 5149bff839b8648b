"""Models, their batches and their per-row losses, in plain PyTorch."""
