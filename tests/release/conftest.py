import sys

import pytest
from release import golden

from unlearn_lab.config.llc import AnchoredSettings
from unlearn_lab.geometry.anchored.sampler import AnchoredSampler


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder holds the inputs and the outputs of the first release's jobs."""
    cheap = AnchoredSampler(chains=2, draws=2, max_steps=8, batch_tokens=32, factor_tokens=32)
    monkeypatch.setattr(AnchoredSettings, "sampler", lambda *_: cheap)  # a setting would give the jobs other folders
    return work_in(golden.unpack(tmp_path, "bb264b2"), monkeypatch)


@pytest.fixture
def released_later(tmp_path, monkeypatch):
    """Likewise for the second release."""
    return work_in(golden.unpack(tmp_path, "7cf0c09"), monkeypatch)


def work_in(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("halved", "worst", "scaled", "scale"):  # another test's copies of the fixture's plug-ins
        monkeypatch.delitem(sys.modules, name, raising=False)
    return folder
