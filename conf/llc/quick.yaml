# A first look: one degree of freedom, and chains far too short to level off.
when: epochs
paper: true
splits: [forget, retain]
engine: fast
chains: 4
draws: 8
burn_in: 0
batch_size: 2
max_length: 32
n_beta: 30
step_size: ${model.step_size}
localization: 100
descent: true
antithetic: true
preconditioner: none
precision: "32"
memory_gb: 4
skip_last_block: true
seed: ${seed}
