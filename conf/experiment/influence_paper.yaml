# @package _global_
# Wichert and Sikdar 2024, "Rethinking Evaluation Methods for Machine Unlearning". The model and the data bring the
# fine-tuning settings, and tuned/experiment/ has KGA's.
defaults:
  - override /model: distilbert-frozen
  - override /data: sst2
  - override /forget: influential
  - override /method: kga
  - override /llc: none
data: {held_out_rows: 0}
influence: {target: test, solver: lissa, damping: 3e-3, scale: 1e4, depth: rows, batch_size: 8}
relearn: {epochs: 0}
