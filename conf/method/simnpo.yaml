_target_: unlearn_lab.methods.simnpo.SimNPO
beta: 2.5  # How sharply the push on a row fades as the row's loss rises.
delta: 0.0  # The loss at which the push on a row has fallen to half.
retain_weight: 1.0  # The weight of the retain loss.
