about: The geometry paper's experiments in docs/replication.md, on the shape of its 1M model, a CPU and local data.
study: >-
  seed=0,1,2 experiment=geometry_study model=1m model.pretrained=false data.max_documents.forget=50 llc.max_length=64
  retrain.repeats=1 metrics.rounding=null evaluation.max_targets=4096
grids:
  - ${study} method=ga,npo llc.when=ends anchored.when=epochs
  # At the paper's rate and alpha, RMU leaves this model's loss as it was. So it gets stronger settings.
  - ${study} method=rmu method.alpha=3 unlearn.lr=2e-3 llc.when=ends anchored.when=epochs
  - ${study} method=rmu relearn.epochs=0 llc.when=never anchored.when=ends
  # The honest retraining shows what the verdict and the signatures say of a model that really forgot.
  - ${study} method=retrain relearn.epochs=0 llc.when=never anchored.when=ends
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
