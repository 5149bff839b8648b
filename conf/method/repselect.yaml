# @package _global_
method:
  _target_: unlearn_lab.methods.repselect.RepSelect
  scale: 0.01  # The norm of the change, as a share of that of the MLPs' matrices.
  directions: 512  # The most singular directions of each gradient that are scaled down.
  rank: 8  # The rank of the adapter that first learns the forget rows.
  adapter_lr: 1e-3  # That adapter's learning rate.
  _search_: {method: {scale: {low: 0.001, high: 1}}}  # What `tune` searches.
unlearn: {epochs: 1}  # Its one epoch is the edit.
