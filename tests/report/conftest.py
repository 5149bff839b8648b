import pytest
import tiny

from unlearn_lab import run


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Two seeds, another setting, another sampling budget, and a diverged, a failed and an unfinished job."""

    def make(out):
        job = [*tiny.DEMO, "llc=quick", "llc.chains=2", "retrain.repeats=1", "method=rmu", f"output_dir={out}"]
        assert tiny.command(*job, "-m", "seed=0,1") == 0
        run([*job, "method.layer=4"])
        run([*job, "llc.draws=2", "relearn.epochs=0"])
        run([*job, "method=ga", "unlearn.lr=1e30"])
        assert tiny.command(*job, "finetune.lr=1e30") == 1
        assert tiny.command(*job, "-m", "method=npo,none", "--shared-only") == 0

    return tiny.made_once(tmp_path_factory, "mixed", make)
