# @package _global_
method:
  _target_: unlearn_lab.methods.pdu.PDU
  multiplier: 100.0  # The first weight of the retain loss.
  step: 5.0  # How fast that weight follows the retain loss's excess over eps.
  eps: 0.3  # The retain loss that is allowed. It must lie above the original's.
  warmup_epochs: 5  # The epochs before the weight starts to change.
  _search_: {unlearn: {lr: {factor: 30}}, method: {multiplier: {factor: 10}}}  # What `tune` searches.
unlearn: {epochs: 10}  # The weight is fixed in the first five.
