device: auto
devices: 1
activation_checkpointing: false
memory_gb: null
precision: null
accumulate_grad_batches: 1
save_every_minutes: 10
