name: CI
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The script installs Chromium and SLURM, and starts SLURM, for which it must be root.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
