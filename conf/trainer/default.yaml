device: auto
precision: 32-true
accumulate_grad_batches: 1
