about: Every method on TOFU's forget10, with the tests of whether forgetting lasts.
grids:
  - >-
    model=pythia-14m data=tofu method=none,retain_finetune,ga,graddiff,npo,simnpo,undial,rmu,kga
    llc.when=ends recovery.tests=[retain,half]
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem_gb: 16, timeout_min: 120}
