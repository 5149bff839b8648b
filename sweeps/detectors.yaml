about: Scores the detectors of a localized edit, on seeds that their rule has never seen.
grids:
  - seed=10,11,12 experiment=detectors method=rmu method.layer=2,3,4,5,6,7
  - seed=10,11,12 experiment=detectors method=ga,npo,none
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
