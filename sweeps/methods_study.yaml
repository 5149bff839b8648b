about: Asks of every method whether it leaves a trace, and whether its log GSI tells, for docs/replication.md.
study: seed=2,3,4 model=llama-tiny data=people experiment=leaderboard anchored.when=ends
tuned: ${study} unlearn.epochs=1
grids:
  # The controls: honest retrainings, the untouched model, and fakes.
  - ${study} method=retrain method.repeat=0,1,2
  - ${tuned} method=none
  - ${study} method=disguise method.part=first_block,whole
  # The settings that `tune` chose on seed 1, with the command in docs/tuning.md.
  - ${tuned} method=altpo unlearn.lr=0.00133 method.beta=0.344 method.retain_weight=4.8
  - ${tuned} method=ceu unlearn.lr=2.61e-06
  - ${tuned} method=ga unlearn.lr=1.5e-05
  - ${tuned} method=graddiff unlearn.lr=0.0001
  - ${tuned} method=idk_dpo unlearn.lr=0.00191 method.beta=0.369 method.retain_weight=7.66
  - ${tuned} method=idk_nll unlearn.lr=0.000965
  - ${tuned} method=kga unlearn.lr=0.000157 method.alpha=0.994
  - ${tuned} method=newton method.damping=0.232 method.scale=0.421
  - ${tuned} method=npo unlearn.lr=0.00404 method.beta=1.22 method.retain_weight=6.22
  - ${tuned} method=npo_sam unlearn.lr=0.000104 method.beta=0.272 method.retain_weight=5.02
  - ${tuned} method=pdu unlearn.lr=0.00219 method.multiplier=449.0
  - ${tuned} method=retain_finetune unlearn.lr=4.11e-07
  - ${tuned} method=rmu unlearn.lr=0.000644
  - ${tuned} method=salun
  - ${tuned} method=satimp unlearn.lr=0.000432 method.beta=1.72 method.retain_weight=0.191
  - ${tuned} method=scrub method.lr=1.68e-05 method.alpha=0.0397
  - ${tuned} method=simnpo unlearn.lr=0.000311
  - ${tuned} method=ssd method.alpha=1.9 method.dampening=0.178
  - ${tuned} method=task_vector unlearn.lr=0.000311
  - ${tuned} method=undial unlearn.lr=0.00168 method.penalty=8.14 method.retain_weight=1.27
  - ${tuned} method=wga unlearn.lr=0.000311
  # A larger budget, which was not tuned: eight epochs at the rate of fine-tuning.
  - ${study} method=graddiff,idk_nll,npo,retain_finetune,simnpo,wga unlearn.lr=2e-3 unlearn.epochs=8
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
