# @package _global_
method:
  _target_: unlearn_lab.methods.salun.SalUn
  lr: 0.013  # The learning rate of SGD, in place of unlearn.lr, whose values suit AdamW.
  share: 0.5  # The share of the weights that may move.
  _search_: {method: {lr: {factor: 30}, share: {low: 0.02, high: 1}}}  # What `tune` searches.
unlearn: {epochs: 10, weight_decay: 5e-4}  # As its authors have them.
