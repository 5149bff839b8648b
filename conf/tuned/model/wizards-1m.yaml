# @package _global_
pretrain: {lr: 3e-3}
finetune: {lr: 2e-3, epochs: 4}
