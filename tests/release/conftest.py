import sys

import pytest
from release import golden

from unlearn_lab.config.llc import AnchoredSettings
from unlearn_lab.geometry.anchored_sampler import AnchoredSampler


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder holds the inputs and the outputs of the first release's jobs."""
    monkeypatch.chdir(golden.unpack(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("halved", "worst", "scaled", "scale"):  # another test's copies of the fixture's plug-ins
        monkeypatch.delitem(sys.modules, name, raising=False)
    cheap = AnchoredSampler(chains=2, draws=2, max_steps=8, batch_tokens=32, factor_tokens=32)
    monkeypatch.setattr(AnchoredSettings, "sampler", lambda *_: cheap)  # a setting would give the jobs other folders
    return tmp_path
