about: The retraining paper's experiments in docs/replication.md, on a CPU and local data.
study: experiment=influence_paper seed=0,1,2 verdict.always=true
sets: ${study} data=sst2_local,trec_local forget=influential,random
grids:
  # The honest retraining shows what the verdict and the anchored LLC say of a model that really forgot.
  - ${sets} forget.fraction=0.1 method=kga,retrain anchored.when=ends
  - ${sets} forget.fraction=0.01,0.2
  - ${study} data=sst2_local,trec_local forget=class_matched forget.fraction=0.1
  - >-
    ${study} data=imdb_local data.max_documents={train:2000,test:500} data.max_length=128
    forget=influential,random forget.fraction=0.1
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
