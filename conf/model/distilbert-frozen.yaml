# @package _global_
defaults:
  - override /data: demo_reviews
model:
  kind: classifier
  name: distilbert/distilbert-base-uncased
  frozen: true
  step_size: 1e-4
  rmu_layer: 3
finetune: {lr: 3e-4, schedule: linear, weight_decay: 0, clip: 1.0}
unlearn: {lr: 5e-5}
relearn: {lr: 3e-4}
llc: {batch_size: 32}  # a row costs the head almost nothing
