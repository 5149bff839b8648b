# docs/settings.md explains these keys. A later entry of this list overrides an earlier one.
defaults:
  - _self_
  - llc: anchored
  - trainer: default
  - logger: wandb
  - method: ga
  - forget: corpus
  - data: wizards
  - model: 1m
  - optional tuned/model: ${data}-${model}
  - optional tuned/method: ${data}-${method}
  - experiment: null
  - optional tuned/experiment: ${experiment}-${method}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
output_dir: outputs
sweep: null
recompute: null
report: true
show_text: auto
leaderboard: null

model:
  kind: language
  pretrained: true
  frozen: false
  revision: null
  like: null
  dtype: float32
  vocabulary: 4096

data:
  subset: null
  revision: null
  tables: null
  text_column: null
  pair_column: null
  question_column: null
  answer_column: null
  group_column: null
  template: auto
  template_args: null
  system_prompt: null
  mix: auto
  classes: null
  holdout: null
  max_documents: null
  max_gb: 2
  max_length: auto
  min_length: 2
  extra_rows: 100
  held_out_rows: 500
  pretrain_share: 0.5
  seed: 0

pretrain: &phase
  epochs: 3
  lr: 1e-3
  batch_size: 16
  weight_decay: 0.01
  schedule: linear
  warmup: 20
  clip: 1.0
  dropout: true

finetune: &constant
  <<: *phase
  epochs: 2
  lr: 5e-5
  schedule: constant
  warmup: 0
  clip: null
  lora_rank: null

unlearn:
  <<: *constant
  lr: 1e-5
  dropout: false
  seed: null

relearn:
  <<: *constant

retrain:
  repeats: 2
  checkpoints: null
  log: null

influence:
  target: validation
  parameters: null
  solver: cg
  damping: 3e-3
  tolerance: 1e-2
  iterations: 200
  scale: null
  depth: null
  batch_size: 8

evaluation:
  max_targets: 65536
  max_compared_targets: 8192
  max_questions: 400
  max_generated: 64
  max_new_tokens: 200
  choices: null
  tasks: null
  max_choices: null

metrics:
  memorization: unlearn_lab.evaluation.memorization.memorization
  membership: unlearn_lab.evaluation.membership.membership
  questions: unlearn_lab.evaluation.questions.questions
  rouge: unlearn_lab.evaluation.questions.rouge
  rounding: unlearn_lab.evaluation.lasting.rounding
  abilities: unlearn_lab.evaluation.abilities.abilities

recovery:
  tests: []
  tolerance: 0.1

verdict:
  tests: [relearn, patch, round, sample, prompt]
  always: false
  level: 0.02
  damage: 0.25
  max_rows: 400
  max_tokens: null
  steps: 30
  lr: null
  lora_rank: null
  batch_size: 16

anchored:
  when: null
  n_beta: 1000
  localization: null
  parts: false
  scales: [1]
  chains: 4
  draws: 6
  precision: 0.1
  max_steps: 80
  batch_tokens: 256
  factor_tokens: 2048
  scored_tokens: 300000

tune:
  trials: 20
  seeds: 3

calibration:
  phase: finetune
  step_sizes: [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4]
  localizations: [100, 10000]

hydra:
  output_subdir: null
  sweep:
    dir: ${output_dir}/runs/${sweep}
    subdir: .
  help:
    app_name: unlearn_lab
    template: |
      unlearn_lab: did the model really forget?

        python -m unlearn_lab                                        one job on invented people
        python -m unlearn_lab -m model=1m,8m,28m method=ga,rmu,npo   a sweep
        python -m unlearn_lab model=hf model.name=FOLDER data=qa data.retain=a.jsonl data.forget=b.jsonl method=npo

      Commands:

        sweep NAME [key=value ...]    run a named sweep; with no name, list them
        tune [key=value ...]          search each method's settings, and rank the methods
        calibrate [key=value ...]     find the sampler's step size and localization
        report FOLDER                 write the HTML page, figures and tables
        audit                         judge checkpoints that were trained elsewhere
        erase                         remove people from a training file and its model, with a record
        export JOB_FOLDER             write the judged model as a Hugging Face folder
        store list | prune            show the store, or free space in it
        workspace                     create the W&B workspace

      The last six have a --help of their own. Choose with GROUP=OPTION (those under tuned/ apply by themselves):

      $APP_CONFIG_GROUPS
      Change any setting with key=value, such as unlearn.lr=1e-4 or output_dir=results.

        -m                      sweep over comma-separated values
        --cfg job               print every setting, and run nothing
        --dry-run               say what each job would use and compute, and the memory, disk and time
        --shared-only           compute only the stages that several jobs share
        -cd FOLDER              add your own config files and classes
        hydra/launcher=joblib   run the jobs side by side
        hydra/launcher=slurm    run them as a SLURM job array
