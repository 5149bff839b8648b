about: The geometry half of docs/replication.md, on a CPU and local data.
grids:
  - experiment=geometry_study model=1m model.pretrained=false seed=0,1,2 method=ga,rmu,npo llc.max_length=64 retrain.repeats=1
  - experiment=geometry_study model=pythia-14m method=ga,rmu,npo llc.when=ends llc.chains=8 retrain.repeats=0
slurm: {cpus_per_task: 2, mem_gb: 8, timeout_min: 60}
