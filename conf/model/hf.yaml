# Any causal language model or sequence classifier. Set model.name to its folder or Hub id. See docs/models.md.
name: null
kind: auto
dtype: auto
step_size: 1e-7
rmu_layer: 3
