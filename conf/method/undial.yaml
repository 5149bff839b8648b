_target_: unlearn_lab.methods.undial.UNDIAL
penalty: 10.0  # The amount that is taken off the true token's logit in the teacher.
retain_weight: 0.0  # The weight of the retain loss.
