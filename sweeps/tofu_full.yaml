about: TOFU's table at its published size, for all three forget splits, with OpenUnlearning's model and budget.
grids:  # Each warms up for one epoch.
  - >-
    experiment=tofu_full data.forget_split=forget01 unlearn.warmup=2
    method=none,graddiff,npo,simnpo,undial,rmu,idk_nll,idk_dpo,wga,satimp,ceu,pdu
  - >-
    experiment=tofu_full data.forget_split=forget05 unlearn.warmup=7
    method=none,graddiff,npo,simnpo,undial,rmu,idk_nll,idk_dpo,wga,satimp,ceu,pdu
  - >-
    experiment=tofu_full data.forget_split=forget10 unlearn.warmup=13
    method=none,graddiff,npo,simnpo,undial,rmu,idk_nll,idk_dpo,wga,satimp,ceu,pdu
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem_gb: 32, timeout_min: 240}
