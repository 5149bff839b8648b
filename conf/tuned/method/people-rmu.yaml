# @package _global_
method: {c: 10.0, alpha: 1.0}
unlearn: {lr: 2e-3}
