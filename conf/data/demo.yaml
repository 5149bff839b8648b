# @package _global_
# Generated stories to retain, and invented facts to forget. Its learning rates are in tuned/.
data:
  generator: stories
  splits: {}
  max_length: 32
  min_length: 16
pretrain: {epochs: 2}
finetune: {batch_size: 8, clip: 1.0}
unlearn: {batch_size: 8}
relearn: {batch_size: 8}
evaluation: {max_targets: 2048, max_compared_targets: 512}
