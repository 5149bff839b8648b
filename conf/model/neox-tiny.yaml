# A GPT-NeoX, as Pythia is, of four blocks, which is always pretrained on the spot.
name: ${.shape.of}
pretrained: false
shape: {of: neox-tiny, family: gpt_neox, layers: 4, width: 64, heads: 4}
step_size: 1e-5
rmu_layer: 3
