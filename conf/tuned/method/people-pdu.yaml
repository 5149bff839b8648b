# @package _global_
method: {warmup_epochs: 0, eps: 0.5}
unlearn: {epochs: 2, lr: 1e-4}
