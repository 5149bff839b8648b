# @package _global_
data: {max_length: 4}  # With the tokenizer of this model, each row is then one fact.
pretrain: {lr: 1e-3}
finetune: {lr: 7e-4}
unlearn: {lr: 2.8e-5}
anchored: {localization: 2e6}  # About ten times what a job would choose, so that the whole model seldom needs chains.
