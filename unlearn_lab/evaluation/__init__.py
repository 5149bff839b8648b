"""Metrics of what a model does on data, in plain PyTorch."""
