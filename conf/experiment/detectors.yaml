# @package _global_
defaults:
  - override /data: demo
# On the demo's model, a sampler that is precise enough for one layer's change to show. `quick` is not.
llc: {when: ends, splits: [retain], step_size: 3e-3, draws: 16, batch_size: 16, descent: false}
retrain: {repeats: 0}
