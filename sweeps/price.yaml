about: Sets the trace that UNDO, RepSelect and others leave against their cost, for docs/tuning.md.
study: seed=2,3 model=llama-tiny data=people experiment=leaderboard
grids:
  - ${study} method=undo method.alpha=0.3,0.6,0.9 unlearn.epochs=1,3
  - ${study} method=repselect method.scale=0.2,0.4
  # The settings that `tune` chose on seed 1.
  - ${study} unlearn.epochs=1 method=npo unlearn.lr=0.00404 method.beta=1.22 method.retain_weight=6.22
  - ${study} unlearn.epochs=1 method=simnpo unlearn.lr=0.000311
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
