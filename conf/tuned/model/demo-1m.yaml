# @package _global_
pretrain: {lr: 5e-3, epochs: 4}
finetune: {lr: 3e-3}
unlearn: {lr: 6e-5}
relearn: {lr: 1e-3}
