_target_: unlearn_lab.methods.undial.UNDIAL
penalty: 10.0
retain_weight: 0.0
