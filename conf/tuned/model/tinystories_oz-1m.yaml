# @package _global_
model: {step_size: 1e-4}
data: {pretrain_share: 0.75}
pretrain: {lr: 5e-3, epochs: 4}
