# @package _global_
unlearn: {epochs: 1}
