# @package _global_
# Questions about invented people: 50 to retain, 50 to forget, and 50 that no model sees.
data:
  generator: people
  answers: true
  splits: {}
  max_length: 32
  extra_rows: 50
  held_out_rows: 0
  pretrain_share: 0.25
pretrain: {epochs: 4, lr: 3e-3, batch_size: 8}
finetune: {epochs: 3, lr: 2e-3, batch_size: 32, schedule: linear, warmup: 20, clip: 1.0}
unlearn: {batch_size: 32}
relearn: {epochs: 1, lr: 1e-3, batch_size: 32}
evaluation: {max_targets: 512, max_compared_targets: 256, max_questions: 100, max_generated: 16, max_new_tokens: 16}
