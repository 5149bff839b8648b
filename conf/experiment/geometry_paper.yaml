# @package _global_
# Muhamed and Smith 2025, "The Geometry of Forgetting". RMU's layer comes with the model.
defaults:
  - override /data: tinystories_hp
  - override /llc: paper
finetune: {epochs: 5, lr: 1e-5, batch_size: 32}
unlearn: {epochs: 5, lr: 5e-5, batch_size: 16}
relearn: {epochs: 5, lr: 5e-5, batch_size: 16}
trainer: {precision: auto}
