# @package _global_
# The geometry paper's protocol, rates and n_beta, on as much text and sampling as two cores allow.
defaults:
  - geometry_paper
  - override /data: tinystories_oz
  - override /llc: quick
  - _self_
llc: {n_beta: by_size}
evaluation: {max_targets: 8192, max_compared_targets: 1024}
calibration: {step_sizes: [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3], localizations: [100]}
