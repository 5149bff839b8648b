# @package _global_
# Your own labelled rows. Each source is a file, a folder or a Hub id. A split that is not given is held out.
defaults:
  - override /forget: random
data:
  labelled: true
  train: null
  test: null
  validation: null
  forget: null  # with forget=corpus: rows to forget, apart from `train`
  splits: {train: train, test: test, validation: validation, forget: train}
  label_column: [label, labels, class, category, sentiment]
finetune: {epochs: 3}
