_target_: unlearn_lab.methods.satimp.SatImp
beta: 5.0  # The power of a token's probability that weighs it.
importance: 1.0  # The power of one minus that probability.
retain_weight: 0.1  # The weight of the retain loss. OpenUnlearning's is 10 times the forget term's.
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 3}, retain_weight: {low: 0.03, high: 10}}}  # What `tune` searches.
