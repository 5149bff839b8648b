"""Influence functions: solvers and scores, in plain PyTorch."""
