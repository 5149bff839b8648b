# @package _global_
method: {max_rows: 256, iterations: 20}
