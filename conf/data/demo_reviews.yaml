# @package _global_
# Generated film reviews. One training label in twenty is flipped on purpose.
defaults:
  - override /forget: random
data:
  labelled: true
  generator: reviews
  splits: {}
finetune: {epochs: 3}
