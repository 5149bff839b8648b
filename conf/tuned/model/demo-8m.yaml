# @package _global_
pretrain: {lr: 1e-3}
finetune: {lr: 7e-4}
unlearn: {lr: 1e-5}
relearn: {lr: 2e-4}
