# @package _global_
# As the authors' code has it. Where there are under 500 retain batches, its rate falls to zero after the warm-up.
method: {direction: reversed, alpha: 0.1, updates_per_epoch: 200, retain_batches: 10, schedule_spans: retain_batches}
unlearn: {epochs: 10, lr: 5e-5, batch_size: 16, weight_decay: 0.01, warmup: 500, schedule: linear, dropout: true}
