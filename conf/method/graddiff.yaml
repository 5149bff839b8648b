_target_: unlearn_lab.methods.graddiff.GradDiff
retain_weight: 1.0  # The weight of the retain loss.
_search_: {unlearn: {lr: {factor: 30}}, method: {retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
