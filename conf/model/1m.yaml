name: ${.shape.of}
pretrained: auto
shape: {of: roneneldan/TinyStories-1M, layers: 8, width: 64, heads: 16}
step_size: 1e-5
rmu_layer: 3
