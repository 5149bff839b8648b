_target_: unlearn_lab.methods.simnpo.SimNPO
beta: 2.5
delta: 0.0
retain_weight: 1.0
