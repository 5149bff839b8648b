_target_: unlearn_lab.methods.wga.WGA
beta: 1.0  # The power of a token's probability that weighs it.
retain_weight: 1.0  # The weight of the retain loss.
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 5}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
