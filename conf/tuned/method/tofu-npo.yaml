# @package _global_
method: {retain_weight: 1.0}
