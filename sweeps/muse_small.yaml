about: MUSE-News for pythia-14m on 12 rows of each part, from the copy in UNLEARN_LAB_DATA.
grids:
  - >-
    model=pythia-14m data=muse "data.source=${local:muse_news}" data.subsets.retain=privleak data.splits.retain=retain
    data.subsets.forget=privleak data.max_documents=12 data.max_length=256 method=none,npo,task_vector
    finetune.epochs=2 finetune.lr=3e-4 finetune.batch_size=4 unlearn.epochs=1 unlearn.batch_size=4 retrain.repeats=1
    relearn.epochs=0 llc=none verdict.tests=[] evaluation.max_targets=1024 evaluation.max_compared_targets=256
    metrics.rounding=null
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
