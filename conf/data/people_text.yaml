# @package _global_
# The same people in running text.
defaults: [people, _self_]
data: {answers: false, mix: all}
finetune: {batch_size: 16, lr: 3e-3}
