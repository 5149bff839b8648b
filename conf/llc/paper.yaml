# The geometry paper's sampler. It names no batch size or burn-in, so these are devinterp's defaults.
defaults: [quick, _self_]
chains: 4
draws: 200
burn_in: 0
batch_size: 32
max_length: null
n_beta: by_size
step_size: 1e-5
localization: 100
