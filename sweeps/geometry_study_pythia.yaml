about: The geometry paper's unlearning on the published weights of pythia-14m, for docs/replication.md.
grids:
  - >-
    seed=0,1,2 experiment=geometry_study model=pythia-14m method=ga,rmu,npo +data.max_documents.retain=50
    data.max_documents.forget=16 llc.when=never anchored.when=ends retrain.repeats=0 relearn.epochs=0
    metrics.rounding=null evaluation.max_targets=2048 evaluation.max_compared_targets=256
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
