# @package _global_
method:
  _target_: unlearn_lab.methods.undo.UNDO
  alpha: 0.6  # How far the student starts from the teacher, towards the target.
  towards: base  # The target: the base, or noise as its authors have it.
  teacher_lr: 1e-5  # The learning rate at which NPO makes the teacher from the original.
  teacher_epochs: 1  # The passes of NPO over the forget rows.
  beta: 0.1  # NPO's beta.
  _search_: {method: {alpha: {low: 0.2, high: 1}, teacher_lr: {factor: 30}}, unlearn: {lr: {factor: 3}}}  # What `tune` searches.
unlearn: {lr: "${finetune.lr}", schedule: "${finetune.schedule}", clip: "${finetune.clip}"}  # It distils as fine-tuning trains.
