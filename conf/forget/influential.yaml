defaults: [random, _self_]
kind: influential
tail: highest
