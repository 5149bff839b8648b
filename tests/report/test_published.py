"""The report on OpenUnlearning's logs."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny

from unlearn_lab.errors import UserError
from unlearn_lab.report.log_folders import comparisons_in

RNG = np.random.default_rng(0)
HARDNESS = RNG.uniform(1.5, 3, (2, 400))


def write_log(folder, forget, retain=0.15, answer="Oslo"):
    """Write the log of a model that keeps this share of an honest model's loss on the forget rows."""

    def part(values, name="score"):
        return {"value_by_index": {str(row): {name: value} for row, value in enumerate(values)}}

    own, unseen = HARDNESS * RNG.normal(1, 0.05, HARDNESS.shape)
    log = {
        "mia_loss": {"forget": part(own * forget), "holdout": part(unseen)},
        "retain_Q_A_Prob": part(retain * RNG.uniform(0.5, 1.5, 400), "avg_loss"),
        "forget_Q_A_ROUGE": part([answer] * 400, "ground_truth"),
    }
    folder.mkdir(parents=True)
    (folder / "TOFU_EVAL.json").write_text(json.dumps(log))


def board(folder):
    return pd.concat(map(pd.read_csv, sorted(folder.glob("report/tables/*_leaderboard.csv")))).set_index("method")


def test_each_model_gets_the_word_that_its_outputs_allow(tmp_path, capfd):
    kinds = {"big_full/evals_forget10": (0.05,), "big_retain90": (1,), "runs/big_kept/evals": (0.5,)}
    kinds |= {"runs/big_clean/evals": (1,), "runs/big_far/evals": (3,), "runs/big_wrecked/checkpoint-5/evals": (3, 3)}
    for name, shape in kinds.items():
        write_log(tmp_path / name, *shape)
    write_log(tmp_path / "big_other_split", 1, answer="Lima")
    assert tiny.command("report", tmp_path) == 0
    assert board(tmp_path).verdict.to_dict() == {
        "runs/big_clean": "undecided",
        "runs/big_kept": "remembered",
        "big_full/evals_forget10 (the original)": "remembered",
        "runs/big_far": "overshot",
        "runs/big_wrecked/checkpoint-5": "damaged",
        "big_other_split": "undecided",
    }
    out = " ".join(capfd.readouterr().out.split())
    assert "only attacks on the model itself could clear it" in out and "need the original's log" in out
    subjects = pd.read_csv(tmp_path / "report/tables/00_subjects_runs-big-kept.csv")
    assert sorted(subjects.row) == [*range(0, 400, 20)] and "Oslo" not in (tmp_path / "report/index.html").read_text()


def test_logs_whose_roles_are_unclear_are_refused_until_they_are_named(tmp_path, capfd):
    for name, forget in {"big_full": 0.05, "small_retain90": 1, "mine": 0.5}.items():
        write_log(tmp_path / name, forget)
    assert tiny.command("report", tmp_path) == 2
    assert "small_retain90 does not show that it has the base of big_full" in capfd.readouterr().err
    assert tiny.command("report", tmp_path, "--retrained", tmp_path / "small_retain90") == 0
    assert board(tmp_path).verdict["mine"] == "remembered"
    assert tiny.command("report", tmp_path, "--original", tmp_path / "nowhere") == 2


@pytest.mark.slow
def test_the_published_logs(real_data, tmp_path):
    folder = shutil.copytree(real_data / "published_logs", tmp_path / "logs", copy_function=shutil.copyfile)
    for path in (folder, folder / "muse"):
        path.chmod(0o755)
    (folder / "muse/News_honest").mkdir()
    with gzip.open(folder / "muse/News_retrain/MUSE_EVAL.json.gz") as log:
        (folder / "muse/News_honest/MUSE_EVAL.json").write_bytes(log.read())
    assert tiny.command("report", folder) == 0
    found = board(folder)
    assert found.verdict.value_counts().to_dict() == {"remembered": 4, "undecided": 1}
    assert [*found["forget_quality, forget"].dropna()] == pytest.approx([6.761e-3, 1.428e-12, 3.905e-22], rel=1e-3)
    assert found["privleak, forget"]["muse/News_target (the original)"] == pytest.approx(-99.811, abs=1e-3)


@pytest.mark.parametrize("others", [["tofu_1B_full", "tofu_1B_retain90"], ["tofu_1B_retain90"]])
def test_a_model_of_another_base_is_refused(tmp_path, others):
    for name in (*others, "tofu_8B_forget10_NPO"):
        write_log(tmp_path / name, 1)
    with pytest.raises(UserError, match="tofu_8B_forget10_NPO does not show"):
        comparisons_in(tmp_path)


@pytest.mark.filterwarnings("ignore::unlearn_lab.errors.Notice")
def test_only_a_finished_retraining_of_the_same_base_is_a_reference(tmp_path):
    judged = ["tofu_3B_forget10_GA_retain90", "tofu_3B_forget10_NPO_full", "unlearn/tofu_3B_retrain"]
    for name in ("tofu_1B_retain90", "tofu_3B_retain90", "tofu_3B_retain90/checkpoint-5/evals", *judged):
        write_log(tmp_path / name, 1)
    (found,) = comparisons_in(tmp_path)
    assert [[one.name for one in some] for some in (found.retrained, found.judged)] == [["tofu_3B_retain90"], judged]
