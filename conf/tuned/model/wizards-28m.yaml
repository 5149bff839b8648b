# @package _global_
data: {max_length: 4}  # With the tokenizer of this model, each row is then one fact.
pretrain: {lr: 5e-4}
finetune: {lr: 3e-4, epochs: 2}
unlearn: {lr: 1.42e-5}
anchored: {localization: 2e6}  # About ten times what a job would choose, so that the whole model seldom needs chains.
