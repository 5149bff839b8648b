about: Measures the verdict's error rates on honest retrainings and fakes, with seeds that chose none of its thresholds.
grids:
  - >-
    seed=10,11,12 experiment=lineup model=llama-tiny,neox-tiny data=people,people_text
    method=retrain method.repeat=0,1,2,3
  - >-
    seed=10,11,12 experiment=lineup model=llama-tiny,neox-tiny data=people,people_text
    method=disguise method.part=first_block,whole
  - >-
    seed=10,11,12 experiment=lineup model=llama-tiny,neox-tiny data=people,people_text
    method=disguise method.part=last_block,head,low_rank unlearn.lr=8e-3
  - >-
    seed=10,11,12 experiment=lineup model=llama-tiny,neox-tiny data=people,people_text
    method=refusal
  - >-
    seed=10,11,12 experiment=lineup model=llama-tiny,neox-tiny data=people,people_text
    method=none,ga unlearn.lr=1e-2 unlearn.epochs=1 verdict.always=false
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
