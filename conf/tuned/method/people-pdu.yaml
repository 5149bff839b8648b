# @package _global_
method: {warmup_epochs: 1, eps: 0.5}
unlearn: {epochs: 2, lr: 1e-4}
