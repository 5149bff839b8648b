# @package _global_
# Tuggener et al. 2020, as in LexGLUE.
defaults:
  - override /forget: random
data:
  labelled: true
  train: coastalcph/lex_glue
  test: coastalcph/lex_glue
  subset: ledgar
  validation: null
  splits: {train: train, test: test, validation: validation}
  label_column: label
  max_length: 512
finetune: {epochs: 3}
