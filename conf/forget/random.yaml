kind: random
fraction: 0.05
count: null
