about: The geometry half of docs/replication.md, on a CPU and local data.
small: experiment=geometry_study model=1m model.pretrained=false seed=0,1,2 llc.max_length=64 retrain.repeats=1
grids:
  - ${small} method=ga,rmu,npo
  # At the paper's rate and alpha, RMU leaves this model's loss as it was.
  - ${small} method=rmu method.alpha=3 unlearn.lr=2e-3
  - >-
    experiment=geometry_study model=pythia-14m method=ga,rmu,npo llc.when=ends llc.chains=8 retrain.repeats=0
    evaluation.max_targets=2048 evaluation.max_compared_targets=256
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
