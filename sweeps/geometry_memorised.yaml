about: The geometry paper's experiments in docs/replication.md, on an original that has memorised its forget rows.
grids:
  - >-
    seed=1,2,3 model=1m data=wizards method=ga,rmu,npo retrain.repeats=1 relearn.epochs=2 metrics.rounding=null
    llc=quick llc.when=ends anchored.when=epochs anchored.localization=2e5
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 60}
