# @package _global_
# On any data, the demo included.
method: {c: 100.0, alpha: 100.0}
