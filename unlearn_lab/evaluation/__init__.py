"""What a model does on data, in plain PyTorch."""
