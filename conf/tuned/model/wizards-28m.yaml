# @package _global_
pretrain: {lr: 5e-4}
finetune: {lr: 3e-4}
