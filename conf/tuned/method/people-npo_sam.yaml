# @package _global_
unlearn: {lr: 1e-4}
