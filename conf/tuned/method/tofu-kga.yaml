# @package _global_
# As many updates as the other methods take on forget10.
method: {updates_per_epoch: 25}
