_target_: unlearn_lab.methods.npo_sam.SharpNPO
beta: 0.1  # The inverse temperature.
retain_weight: 1.0  # The weight of the retain loss.
rho: 0.01  # The distance uphill at which the forget gradient is taken.
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 5}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
