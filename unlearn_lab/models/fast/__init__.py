"""Faster ways to compute what a model computes. Each is tested against the plain way."""
