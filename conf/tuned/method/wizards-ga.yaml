# @package _global_
unlearn: {batch_size: 64}
