_target_: unlearn_lab.methods.idk_nll.IdkNLL
retain_weight: 1.0  # The weight of the retain loss.
refusals: null  # A file of refusals, in place of our own 25.
_search_: {unlearn: {lr: {factor: 30}}, method: {retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
