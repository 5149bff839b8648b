# @package _global_
finetune: {lr: 1e-3, schedule: linear, warmup: 20, clip: 1.0}
unlearn: {lr: 1e-5, clip: 1.0}
relearn: {lr: 1e-4, clip: 1.0}
