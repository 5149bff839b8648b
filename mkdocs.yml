site_name: unlearn_lab
site_description: Did the model really forget?
theme: {name: readthedocs, highlightjs: false}
use_directory_urls: false
hooks: [docs/reference.py]
exclude_docs: "*.py*"
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, heading_level: 3, docstring_style: null}
nav:
  - Start: index.md
  - Walkthroughs:
      - Did my model forget?: did-it-forget.md
      - Remove these people: remove-people.md
      - Is my new method better?: new-method.md
  - The ideas: concepts.md
  - How to:
      - Erase people: erase.md
      - Run your own model: models.md
      - Give your own files: data.md
      - Keep rows private: privacy.md
      - Choose settings: settings.md
      - Audit, report and export: report.md
      - Run a benchmark: benchmarks.md
      - Tune and rank methods: tuning.md
      - Add a method or a metric: extending.md
      - Use a cluster: slurm.md
      - Log to W&B: wandb.md
      - Upgrade: upgrading.md
  - What is measured:
      - The verdict: verdict.md
      - Unlearning methods: methods.md
      - Behavioural metrics: metrics.md
      - Against retraining: retraining.md
      - The anchored LLC: anchored.md
      - The paper's LLC: llc.md
      - Finding an edit: detectors.md
  - Findings:
      - The study: replication.md
      - Performance: performance.md
  - Reference:
      - Settings: reference/settings.md
      - Metrics: reference/metrics.md
      - Python: reference/python.md
      - A job's files: results.md
      - The store: store.md
      - Architecture: architecture.md
