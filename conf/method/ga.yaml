_target_: unlearn_lab.methods.ga.GradientAscent
_search_: {unlearn: {lr: {factor: 30}}}  # What `tune` searches.
