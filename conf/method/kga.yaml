# @package _global_
method:
  _target_: unlearn_lab.methods.kga.KGA
  alpha: 0.1
  direction: printed
  updates_per_epoch: 100
  retain_batches: 1
  stop_at: 0.1
  schedule_spans: updates
unlearn: {schedule: linear}
