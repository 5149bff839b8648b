_target_: unlearn_lab.methods.ga.GradientAscent
