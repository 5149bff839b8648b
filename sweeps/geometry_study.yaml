about: The geometry paper's experiments in docs/replication.md, on the shape of its 1M model, a CPU and local data.
study: >-
  seed=0,1,2 experiment=geometry_study model=1m model.pretrained=false data.max_documents.forget=50 llc.max_length=64
  retrain.repeats=1 metrics.rounding=null evaluation.max_targets=4096 anchored.when=ends
grids:
  - ${study} method=ga,npo llc.when=ends
  - ${study} method=rmu relearn.epochs=0 llc.when=never
  # At the paper's rate and alpha, RMU leaves this model's loss as it was. So it is also run with stronger settings.
  - ${study} method=rmu method.alpha=3 unlearn.lr=2e-3 llc.when=ends
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
