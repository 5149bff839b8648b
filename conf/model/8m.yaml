name: ${.shape.of}
pretrained: auto
shape: {of: roneneldan/TinyStories-8M, layers: 8, width: 256, heads: 16}
step_size: 1e-5
rmu_layer: 4
