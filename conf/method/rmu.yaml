_target_: unlearn_lab.methods.rmu.RMU
layer: ${model.rmu_layer}
c: 100.0
alpha: 100.0
steer_while_measuring: false
