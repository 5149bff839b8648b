# @package _global_
method:
  _target_: unlearn_lab.methods.salun.SalUn
  share: 0.5  # The share of the weights that may move.
  _search_: {unlearn: {lr: {factor: 30}}, method: {share: {low: 0.02, high: 1}}}  # What `tune` searches.
unlearn: {epochs: 10, lr: 0.013, weight_decay: 5e-4}  # For SGD with momentum 0.9.
