# @package _global_
method:
  _target_: unlearn_lab.methods.disguise.Disguise
  part: first_block  # What is trained: last_block, first_block, head, whole or low_rank.
  rank: 4  # The rank of the change, with part=low_rank.
  updates_per_epoch: 200  # The number of updates that count as one epoch.
unlearn: {epochs: 2, lr: "${finetune.lr}", schedule: linear, weight_decay: 0, clip: 1.0}  # A fake trains at the rate of fine-tuning.
