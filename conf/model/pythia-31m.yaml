name: EleutherAI/pythia-31m
step_size: 1e-7
rmu_layer: 3
