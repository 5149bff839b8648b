_target_: unlearn_lab.methods.altpo.AltPO
beta: 0.1  # The inverse temperature.
retain_weight: 1.0  # The weight of the retain loss.
samples: 5  # The false answers for each question.
max_new_tokens: 200  # The most tokens in a false answer.
prompt: null  # The request for a false answer, with {question} and {answer} in it, in place of ours.
_search_: {unlearn: {lr: {factor: 30}}, method: {beta: {factor: 5}, retain_weight: {low: 0.1, high: 10}}}  # What `tune` searches.
