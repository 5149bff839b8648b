_target_: unlearn_lab.methods.retain_finetune.RetainFinetune
_search_: {unlearn: {lr: {factor: 30}}}  # What `tune` searches.
