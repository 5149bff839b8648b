# @package _global_
method: {retain_weight: 1.0, beta: 0.5}
unlearn: {lr: 1.5e-4}
