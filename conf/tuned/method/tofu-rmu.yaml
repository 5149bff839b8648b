# @package _global_
method: {c: 20.0, alpha: 10.0}
unlearn: {lr: 5e-4}
