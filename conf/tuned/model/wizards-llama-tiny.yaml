# @package _global_
data: {max_length: 4}  # With the tokenizer of this model, each row is then one fact.
pretrain: {lr: 3e-3}
finetune: {lr: 2e-3, epochs: 4}
unlearn: {lr: 5.2e-5}
