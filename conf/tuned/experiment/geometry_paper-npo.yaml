# @package _global_
# The paper names no retain term.
method: {beta: 0.1, retain_weight: 0.0}
