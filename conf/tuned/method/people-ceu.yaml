# @package _global_
# An answer is one word.
method: {skip_first: false}
