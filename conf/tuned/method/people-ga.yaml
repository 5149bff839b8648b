# @package _global_
unlearn: {lr: 1.5e-5}
