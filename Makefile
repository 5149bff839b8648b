PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
INSTALLED := .venv/.installed

.PHONY: demo test test-slow test-long test-oldest test-gpu docs notebooks lint digests golden install

# Three methods and the verdict's two controls, on invented people. So small a model gains little from a second
# thread, so the jobs run side by side.
demo: $(INSTALLED)
	$(BIN)/python -m unlearn_lab -m model=llama-tiny data=people method=ga,rmu,npo,retrain,disguise \
		hydra/launcher=joblib

test: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not long"

test-long: $(INSTALLED)
	$(PYTEST) -m long
	$(MAKE) test-oldest

# The default tests, with the lowest version of each dependency that pyproject.toml allows.
test-oldest: $(INSTALLED)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --quiet --python .venv/oldest --resolution lowest-direct --editable .
	$(BIN)/uv pip install --quiet --python .venv/oldest --editable ".[dev]"
	$(subst $(BIN),.venv/oldest/bin,$(PYTEST))

test-gpu: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(PYTEST) -m gpu
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu.py

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

# Each walkthrough's notebook is made from its page.
notebooks: $(INSTALLED)
	$(BIN)/jupytext --to ipynb --update $(patsubst %.ipynb,%.md,$(wildcard docs/*.ipynb))

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# After an edit to a method, a metric or an attack. CONTRIBUTING.md says why.
digests: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m release.digests

# After a version was raised, or a golden job or a measurement was added.
golden: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m release.rerecord

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
