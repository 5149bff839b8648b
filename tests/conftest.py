import gc
import os
import sys
from pathlib import Path

import absl.logging
import pytest
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_DISABLE_WEAVE"] = "1"  # W&B would take the tests' folder `verdict` for a library of that name
os.environ["WANDB_ERROR_REPORTING"] = "false"
# rouge-score brings in absl, whose handler would close pytest's captured stream when Hydra resets logging.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__
settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each full collection would walk through all of the imported libraries, which takes half a second."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def no_hub(request, monkeypatch, tmp_path_factory):
    """Only the slow tests may download."""
    import datasets
    import huggingface_hub

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.fixture
def real_data():
    if "UNLEARN_LAB_DATA" not in os.environ:
        pytest.skip("UNLEARN_LAB_DATA does not name a folder of real data sets")
    return Path(os.environ["UNLEARN_LAB_DATA"])


@pytest.fixture(scope="session")
def controls(tmp_path_factory):
    """The output of a retraining and of a model that only hides the rows, with every attack run."""
    import tiny

    lean = ["experiment=lineup", "retrain.repeats=1", "logger=none", "trainer.device=cpu", "verdict.max_rows=150"]

    def sweep(out):
        jobs = ["-m", "model=llama-tiny", "data=people", "method=retrain,disguise"]
        assert tiny.command(*jobs, *lean, f"output_dir={out}") == 0

    return tiny.made_once(tmp_path_factory, "controls", sweep)
