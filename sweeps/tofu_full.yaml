about: TOFU's table at its published size, for all three forget splits, with OpenUnlearning's model and budget.
grids:
  - >-
    model=hf model.name=meta-llama/Llama-3.2-1B-Instruct model.dtype=float32 data=tofu data.extra_rows=0
    data.forget_split=forget01,forget05,forget10 method=none,graddiff,npo,simnpo,undial,rmu,idk_nll,idk_dpo,wga,satimp,ceu,pdu
    unlearn.epochs=10 unlearn.lr=1e-5 finetune.schedule=linear unlearn.schedule=linear
    finetune.lr=1e-5 finetune.batch_size=8 unlearn.batch_size=8 trainer.accumulate_grad_batches=4 trainer.precision=auto
    llc=none relearn.epochs=0
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem_gb: 32, timeout_min: 240}
