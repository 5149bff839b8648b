name: EleutherAI/pythia-31m
step_size: 1e-8
rmu_layer: 3
