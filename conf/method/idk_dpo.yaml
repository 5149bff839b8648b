_target_: unlearn_lab.methods.idk_dpo.IdkDPO
beta: 0.1  # The inverse temperature.
retain_weight: 1.0  # The weight of the retain loss.
refusals: null  # A file of refusals, in place of our own 25.
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 5}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
