about: The retraining paper's grid, on the Hub's data. Whole DistilBERT needs a GPU.
grids:
  - >-
    experiment=influence_paper model=distilbert,distilbert-frozen data=sst2,trec,imdb seed=0,1,2
    forget=random,influential forget.fraction=0.01,0.02,0.05,0.1,0.15,0.2
slurm: {gpus_per_node: 1, cpus_per_task: 4, mem_gb: 32, timeout_min: 480}
