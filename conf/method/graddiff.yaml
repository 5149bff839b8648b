_target_: unlearn_lab.methods.graddiff.GradDiff
retain_weight: 1.0  # The weight of the retain loss.
