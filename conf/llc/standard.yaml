defaults: [quick, _self_]
chains: 8
draws: 200
batch_size: 8
max_length: 256
