# @package _global_
# Maas et al. 2011.
defaults:
  - override /forget: random
data:
  labelled: true
  train: stanfordnlp/imdb
  test: stanfordnlp/imdb
  validation: null
  splits: {train: train, test: test, validation: validation}
  label_column: label
  max_length: 512
finetune: {epochs: 3}
