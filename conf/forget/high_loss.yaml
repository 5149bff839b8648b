defaults: [random, _self_]
kind: high_loss
