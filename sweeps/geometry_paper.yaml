about: The geometry paper's grid, on the Hub's models and data. It needs a GPU.
grids:
  - experiment=geometry_paper model=1m,8m,28m method=ga,rmu,npo
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem_gb: 32, timeout_min: 1440}
