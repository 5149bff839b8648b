# @package _global_
# OpenUnlearning's model and training budget for TOFU.
defaults:
  - override /data: tofu
  - override /model: hf
  - override /llc: none
model: {name: meta-llama/Llama-3.2-1B-Instruct, dtype: float32}
data: {extra_rows: 0}
finetune: {lr: 1e-5, batch_size: 8, schedule: linear, warmup: 125}
unlearn: {epochs: 10, lr: 1e-5, batch_size: 8, schedule: linear}
relearn: {epochs: 0}
trainer: {accumulate_grad_batches: 4, precision: auto}
