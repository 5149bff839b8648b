# @package _global_
# Li and Roth 2002. On the Hub, `label` is the fine class; a copy with coarse classes alone may call them `label`.
defaults:
  - override /forget: random
data:
  labelled: true
  train: SetFit/TREC-QC
  test: SetFit/TREC-QC
  validation: null
  splits: {train: train, test: test, validation: validation}
  label_column: [label_coarse, label]
finetune: {epochs: 6}
