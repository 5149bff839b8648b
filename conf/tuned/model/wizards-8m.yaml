# @package _global_
pretrain: {lr: 1e-3}
finetune: {lr: 7e-4}
