_target_: unlearn_lab.methods.undial.UNDIAL
penalty: 10.0  # The amount that is taken off the true token's logit in the teacher.
retain_weight: 0.0  # The weight of the retain loss.
_search_: {unlearn: {lr: {factor: 30}}, method: {penalty: {factor: 3}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
