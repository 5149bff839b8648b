about: MUSE-News at its published size, on its authors' target and retrained models.
grids:
  - >-
    model=hf model.name=muse-bench/MUSE-News_target model.dtype=bfloat16 finetune.epochs=0
    retrain.checkpoints=[muse-bench/MUSE-News_retrain] data=muse method=none,graddiff,npo,simnpo,task_vector
    unlearn.epochs=10 unlearn.batch_size=4 trainer.accumulate_grad_batches=8 trainer.devices=4 trainer.precision=auto
    trainer.activation_checkpointing=true llc=none relearn.epochs=0
slurm: {gpus_per_node: 4, cpus_per_task: 16, mem_gb: 256, timeout_min: 480}
