_target_: unlearn_lab.methods.rmu.RMU
layer: ${model.rmu_layer}  # The block, counted from one, whose output is steered.
c: 100.0  # The length of the vector that the forget rows are steered to.
alpha: 100.0  # The weight of keeping the retain rows' hidden states.
steer_while_measuring: false  # Whether the forget rows are also measured with the vector added.
_search_: {unlearn: {lr: {factor: 30}}, method: {c: {factor: 10}, alpha: {factor: 10}}}  # What `tune` searches.
