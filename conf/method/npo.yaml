_target_: unlearn_lab.methods.npo.NPO
beta: 0.1  # The inverse temperature. Near 0, NPO is gradient ascent.
retain_weight: 0.0  # The weight of the retain term.
retain_loss: nll  # The retain term is the loss (`nll`), or the KL divergence from the original (`kl`).
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 5}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
