# @package _global_
defaults:
  - override /data: demo_reviews
model:
  kind: classifier
  name: distilbert/distilbert-base-uncased
  step_size: 1e-6
  rmu_layer: 3
finetune: {lr: 5e-5, schedule: linear, weight_decay: 0, clip: 1.0}
llc: {batch_size: 16}  # a row has one target, so two rows a draw are mostly noise
