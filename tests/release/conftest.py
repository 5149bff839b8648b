import sys

import pytest
from release import golden


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The working folder holds the inputs and the outputs of the first release's jobs."""
    monkeypatch.chdir(golden.unpack(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("halved", "worst", "scaled", "scale"):  # another test's copies of the fixture's plug-ins
        monkeypatch.delitem(sys.modules, name, raising=False)
    return tmp_path
