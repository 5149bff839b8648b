about: WMDP's cybersecurity questions beside MMLU, on the model of its paper.
grids:
  - >-
    model=hf model.name=HuggingFaceH4/zephyr-7b-beta model.rmu_layer=8 data=wmdp method=none,rmu,npo unlearn.lora_rank=32
    unlearn.epochs=1 unlearn.lr=1e-4 unlearn.batch_size=4 trainer.precision=auto trainer.activation_checkpointing=true
    llc=none relearn.epochs=0
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem_gb: 64, timeout_min: 480}
