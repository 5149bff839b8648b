# @package _global_
method:
  _target_: unlearn_lab.methods.ssd.SSD
  alpha: 10.0  # How many times more a weight must matter to the forget rows than to all, to be dampened.
  dampening: 1.0  # A lower value dampens more.
  _search_: {method: {alpha: {low: 1, high: 100}, dampening: {low: 0.1, high: 10}}}  # What `tune` searches.
unlearn: {epochs: 1}  # Its one epoch is the edit.
