# @package _global_
pretrain: {lr: 5e-4}
finetune: {lr: 3e-4}
unlearn: {lr: 4e-6}
relearn: {lr: 1e-4}
