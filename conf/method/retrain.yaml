# @package _global_
method:
  _target_: unlearn_lab.methods.retrain.Retrained
  repeat: 0  # Each value gives another retraining. None of them is one of the job's references.
unlearn: {epochs: 1}  # Its one epoch only copies the retrained weights.
