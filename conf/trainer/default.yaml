device: auto
precision: 32-true
accumulate_grad_batches: 1
save_every_minutes: 10
