# @package _global_
method: {alpha: 5.0}  # MUSE's value for News
