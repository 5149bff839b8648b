_target_: unlearn_lab.methods.task_vector.TaskVector
alpha: 1.0  # How many times the change from further training on the forget rows is subtracted.
_search_: {unlearn: {lr: {factor: 30}}, method: {alpha: {low: 0.3, high: 10}}}  # What `tune` searches.
