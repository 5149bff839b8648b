about: The retraining paper's experiments in docs/replication.md, on a CPU and local data.
study: experiment=influence_paper seed=0,1,2 verdict.always=true
grids:
  - ${study} data=sst2_local,trec_local forget=influential,random forget.fraction=0.01,0.02,0.05,0.15,0.2
  # The honest retraining shows what the verdict and the anchored LLC say of a model that really forgot.
  - ${study} data=sst2_local,trec_local forget=influential,random forget.fraction=0.1 method=kga,retrain anchored.when=ends
  - ${study} data=sst2_local,trec_local forget=influential,random forget.fraction=0.01,0.05 method=retrain
  - ${study} data=sst2_local,trec_local forget=influential forget.tail=lowest forget.fraction=0.1
  - ${study} data=sst2_local,trec_local forget=class_matched,high_loss forget.fraction=0.1
  - >-
    ${study} data=imdb_local data.max_documents={train:2000,test:500} data.max_length=256
    forget=influential,random,class_matched forget.fraction=0.1
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
