# @package _global_
# Facts about invented people: 16 wizards to forget, and 16 wizards and farmers to retain. Its learning rates are in tuned/.
data:
  generator: wizards
  mix: all
  splits: {}
  max_length: 32
  extra_rows: 0
  held_out_rows: 0
pretrain: {epochs: 1, batch_size: 8, warmup: 10}
finetune: {epochs: 3, batch_size: 16, schedule: linear, warmup: 10, clip: 1.0}
unlearn: {batch_size: 32}
relearn: {epochs: 1, batch_size: 32}
evaluation: {max_targets: 768, max_compared_targets: 192}
verdict: {steps: 10}
