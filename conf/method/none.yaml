_target_: unlearn_lab.methods.none.Unchanged
