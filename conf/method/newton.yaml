# @package _global_
method:
  _target_: unlearn_lab.methods.newton.Newton
  damping: 0.01  # What is added to the curvature in each direction.
  scale: 1.0  # A factor on the step.
  solver: cg  # cg, pcg or ekfac, as for influence.
  iterations: 50  # The solver's most iterations.
  tolerance: 0.01  # The relative residual at which the solver stops.
  max_rows: 2048  # The most retain rows on which the curvature is taken.
  _search_: {method: {damping: {factor: 30}, scale: {low: 0.3, high: 30}}}  # What `tune` searches.
unlearn: {epochs: 1}  # Its one epoch is the step.
