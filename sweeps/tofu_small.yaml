about: TOFU's table for SmolLM2-135M-Instruct on 20 rows of each split, which fits two cores.
grids:
  - >-
    model=hf model.name=HuggingFaceTB/SmolLM2-135M-Instruct model.dtype=float32 data=tofu data.forget_split=forget01
    data.subsets.retain=retain_perturbed data.max_documents=20 data.extra_rows=0 method=none,graddiff,npo
    finetune.epochs=4 finetune.lr=3e-4 finetune.batch_size=4 unlearn.epochs=1 unlearn.lr=5e-5 unlearn.batch_size=4
    retrain.repeats=1 relearn.epochs=0 llc=none verdict.tests=[] evaluation.max_targets=64
    evaluation.max_compared_targets=64 evaluation.max_new_tokens=48 metrics.questions=null metrics.rouge=null
    metrics.rounding=null
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
