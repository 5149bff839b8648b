# The anchored LLC alone. Changing a setting that only the paper's estimator reads adds that estimator, as in `quick`.
defaults: [quick, _self_]
paper: null
