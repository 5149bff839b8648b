_target_: unlearn_lab.methods.simnpo.SimNPO
beta: 2.5  # How sharply the push on a row fades as the row's loss rises.
delta: 0.0  # The loss at which the push on a row has fallen to half.
retain_weight: 1.0  # The weight of the retain loss.
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 5}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
