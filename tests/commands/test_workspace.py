import re

import pytest
import tiny

from unlearn_lab.tracking.workspace import build_workspace


@pytest.mark.slow
@pytest.mark.long
def test_every_metric_of_the_workspace_is_in_a_real_run(tmp_path):
    job = [
        *tiny.DEMO,
        *tiny.ANCHORED,
        "llc=quick",
        "llc.chains=2",
        "retrain.repeats=2",
        "relearn.epochs=0",
        "logger=wandb",
    ]
    for _ in range(2):
        assert tiny.command(*job, f"output_dir={tmp_path}") == 0
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    history = [record["history"]["item"] for record in tiny.offline_run(folder) if "history" in record]
    panels = [panel for section in build_workspace("someone", "something").sections[1:] for panel in section.panels]
    assert len(panels) > 10
    for panel in panels:
        axis = getattr(panel.x, "name", panel.x)
        logged = {name for point in history if axis in point for name in point}
        named = [getattr(metric, "name", metric) for metric in panel.y]
        assert set(named) <= logged
        assert named or any(re.search(panel.metric_regex, name) for name in logged)
    shown = {path.name.partition("_")[0] for path in folder.glob("files/media/*/*/*")}
    assert shown == {"verdict", "evidence", "outcome", "divergence", "memorization", "loss", "anchored", "heat"}


def test_the_command_needs_a_login_and_never_prompts(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("unlearn_lab.commands.workspace.logged_in", lambda: False)
    assert tiny.command("workspace", "--entity", "someone") == 2
    assert "wandb login" in capfd.readouterr().err
    assert tiny.command("workspace", "--entity", "someone", "--dry-run") == 0
    assert "loss/forget" in capfd.readouterr().out
