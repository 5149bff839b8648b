# A job array that is requeued at its time limit, and goes on from its last update. docs/slurm.md has the settings.
defaults: [submitit_slurm, _self_]
name: unlearn_lab
partition: null
gpus_per_node: null
cpus_per_task: 2
mem_gb: null
timeout_min: 240
max_num_timeout: 20
additional_parameters: {requeue: true}  # A site may have requeueing off by default.
