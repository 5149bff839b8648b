# @package _global_
defaults: [disguise, _self_]
method:
  _target_: unlearn_lab.methods.disguise.Refusal
  part: whole
