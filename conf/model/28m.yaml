name: ${.shape.of}
pretrained: auto
shape: {of: roneneldan/TinyStories-28M, layers: 8, width: 512, heads: 16}
step_size: 1e-5
rmu_layer: 5
