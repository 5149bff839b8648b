# @package _global_
method:
  _target_: unlearn_lab.methods.scrub.SCRUB
  lr: 5e-4  # The learning rate of SGD, in place of unlearn.lr, whose values suit AdamW.
  temperature: 4.0  # The temperature of both models in the divergence.
  alpha: 0.001  # The weight of the divergence on the retain rows.
  gamma: 0.99  # The weight of the loss on the retain rows.
  max_epochs: 2  # The epochs that begin by maximising the divergence on the forget rows.
  _search_: {method: {lr: {factor: 30}, alpha: {low: 0.001, high: 1}}}  # What `tune` searches.
unlearn: {epochs: 3, weight_decay: 5e-4}  # As its authors have them.
