# @package _global_
# Socher et al. 2013.
defaults:
  - override /forget: random
data:
  labelled: true
  train: SetFit/sst2
  test: SetFit/sst2
  validation: null
  splits: {train: train, test: test, validation: validation}
  label_column: label
finetune: {epochs: 3}
