# @package _global_
method: {c: 10.0, alpha: 2.0}
unlearn: {lr: 2e-3, batch_size: 8}
