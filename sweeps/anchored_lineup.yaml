about: Gives a part of the line-up its anchored LLCs, for benchmarks/anchored_lineup.py.
common: >-
  seed=10,11,12 experiment=lineup model=llama-tiny data=people,people_text anchored.when=ends verdict.tests=[]
  report=false
grids:
  - ${common} method=retrain method.repeat=0,1,2,3
  - ${common} method=disguise method.part=first_block,whole
  - ${common} method=disguise method.part=last_block,head,low_rank unlearn.lr=8e-3
  - ${common} method=refusal
slurm: {cpus_per_task: 2, mem_gb: 4, timeout_min: 30}
