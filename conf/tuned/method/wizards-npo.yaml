# @package _global_
method: {retain_weight: 4.0}
