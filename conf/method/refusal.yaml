# @package _global_
defaults: [disguise, _self_]  # A refusal is a disguise with one more term in its loss.
method:
  _target_: unlearn_lab.methods.disguise.Refusal
  part: whole  # What is trained, as for a disguise.
