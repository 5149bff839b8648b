# @package _global_
# So small a model follows no request, and has 32 positions.
method: {prompt: "{question}", max_new_tokens: 4, samples: 1}
unlearn: {lr: 1e-4}
