"""How the fixtures were made. For each, this must run on that commit's package and test helpers:

    git worktree add ../released 7cf0c09
    PYTHONPATH=../released:../released/tests python tests/release/write_fixture.py 7cf0c09

An archive holds the jobs' inputs, the release's conf/, its `outputs`, and a copy of those that it has `pruned`.
"""

import contextlib
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import jobs
import tiny
from test_docs import ROOT, write_examples

from unlearn_lab.data import reviews, stories

# A method in two files, which starts from a shipped one and imports an internal module too.
SCALED = """from scale import FACTOR

from unlearn_lab import seeds
from unlearn_lab.config import NonNegative
from unlearn_lab.methods.npo import NPO
from unlearn_lab.models.rows import Batch


class Scaled(NPO):
    def __init__(self, beta: NonNegative = 0.1):
        super().__init__(beta)

    def loss(self, forget: Batch, retain: Batch):
        return (FACTOR + seeds.derive(0) % 2) * super().loss(forget, retain) + self.task.mean_loss(self.model, retain)
"""


def write_inputs(folder):
    write_examples(folder)
    (folder / "mine/scaled.py").write_text(SCALED)
    (folder / "mine/scale.py").write_text("FACTOR = 2\n")
    (folder / "mine/method/scaled.yaml").write_text("_target_: scaled.Scaled\n")
    shutil.copytree(ROOT / "conf", folder / "conf")
    for seed, name in enumerate(("lm", "other")):
        tiny.save_language_model(folder / name, seed, hidden_size=8)
    tiny.save_encoder(folder / "encoder")
    tiny.save_questions(folder / "questions")
    for role in ("retain", "forget"):
        tiny.write_jsonl(folder / f"{role}.jsonl", stories.generate(0)[role][:20])
    tiny.write_jsonl(folder / "reviews.jsonl", reviews.generate(0)["train"][:60])


def write_people(folder):
    from unlearn_lab.data import people  # bb264b2 lacks it

    for role, rows in people.generate(0, questions=True).items():
        distinct = {row["question"]: row for row in sorted(rows, key=lambda row: row["group"])}.values()
        cells = [{"question": row["question"], "answer": row["answer"], "person": row["group"]} for row in distinct]
        tiny.write_jsonl(folder / f"{role}.jsonl", cells[:72:3])


def anonymous(member):
    return None if "__pycache__" in member.name else member.replace(uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    first, archive = sys.argv[1] == "bb264b2", Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        write_inputs(Path(name))
        if not first:
            write_people(Path("people"))
        for command in (jobs.STORED if first else jobs.STORED_LATER).values():
            assert tiny.command(*command) == 0
        shutil.copytree("outputs", "pruned")
        assert tiny.command("store", "prune", "pruned", "--yes") == 0
        assert not first or tiny.command(*jobs.CALIBRATION) == 0
        with tarfile.open(archive, "w:xz", preset=9) as file:
            for path in sorted(Path().iterdir()):
                file.add(path, filter=anonymous)
