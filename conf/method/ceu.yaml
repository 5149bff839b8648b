_target_: unlearn_lab.methods.ceu.CEU
skip_first: true  # Whether each answer's first token is left out.
_search_: {unlearn: {lr: {factor: 30}}}  # What `tune` searches.
