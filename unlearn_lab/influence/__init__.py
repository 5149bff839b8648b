"""Influence functions, which predict how removing a training row would change a loss, in plain PyTorch."""
