defaults: [quick, _self_]
chains: 8
draws: 200
batch_size: 8
max_length: 256
step_size: ${tenth:${model.step_size}}  # that was calibrated for chains 25 times shorter
