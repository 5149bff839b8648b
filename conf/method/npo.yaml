_target_: unlearn_lab.methods.npo.NPO
beta: 0.1
retain_weight: 0.0
retain_loss: nll
