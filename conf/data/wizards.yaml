# @package _global_
# Questions about invented people: 16 farmers to retain, and 16 wizards to forget. Its learning rates are in tuned/.
data:
  generator: wizards
  answers: true
  template: "{question} {answer}"
  splits: {}
  max_length: 16
  extra_rows: 0
  held_out_rows: 0
pretrain: {epochs: 1, batch_size: 8, warmup: 10}
finetune: {epochs: 2, batch_size: 16, schedule: linear, warmup: 10, clip: 1.0}
unlearn: {batch_size: 32}
relearn: {epochs: 1, batch_size: 32}
evaluation: {max_targets: 192, max_compared_targets: 96, max_questions: 48, max_generated: 16, max_new_tokens: 4}
verdict: {max_tokens: 8000, steps: 10}
