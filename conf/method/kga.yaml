# @package _global_
method:
  _target_: unlearn_lab.methods.kga.KGA
  alpha: 0.1  # The weight of the divergence from the original on the retain rows.
  direction: printed  # `printed` takes each KL divergence as the paper prints it, and `reversed` swaps its arguments.
  updates_per_epoch: 100  # The number of updates that count as one epoch.
  retain_batches: 1  # The retain batches in each update.
  stop_at: 0.1  # Training stops once the knowledge gap is below this share of its first value.
  schedule_spans: updates  # The learning rate reaches zero after all `updates`, or one pass of `retain_batches`.
  _search_: {unlearn: {lr: {factor: 30}}, method: {alpha: {factor: 10}}}  # What `tune` searches.
unlearn: {schedule: linear}  # KGA's learning rate falls in a line.
