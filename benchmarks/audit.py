"""The time until an audit of pythia-14m on TOFU prints its verdict, where the outputs settle it and where they do not.

    python benchmarks/audit.py TOFU_FOLDER WORK_FOLDER

The first run trains the models into WORK_FOLDER: an original, three references and one more retraining, on forget05 and
300 retain rows. The untouched model is the original after one epoch of gradient ascent at a tiny rate.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import hardware

PROGRAM = [sys.executable, "-u", "-m", "unlearn_lab"]
TRAINING = """model=pythia-14m data=qa data.extra_rows=0 data.held_out_rows=0 finetune.epochs=5 finetune.lr=1e-3
finetune.schedule=linear finetune.warmup=10 finetune.clip=1 retrain.repeats=3 relearn.epochs=0 llc=none logger=none
report=false evaluation.max_targets=64 evaluation.max_compared_targets=16 evaluation.max_generated=0 verdict.tests=[]"""


def train(tofu, work):
    with (tofu / "retain95.jsonl").open(encoding="utf-8") as rows:
        (work / "retain.jsonl").write_text("".join(itertools.islice(rows, 300)), encoding="utf-8")
    files = [
        "data.retain=retain.jsonl",
        f"data.forget={tofu}/forget05.jsonl",
        f"data.forget_test={tofu}/holdout05.jsonl",
    ]
    for name, more in {"honest": ["method=retrain"], "untouched": ["unlearn.lr=1e-8", "unlearn.epochs=1"]}.items():
        subprocess.run([*PROGRAM, *TRAINING.split(), *files, *more, f"sweep={name}"], cwd=work, check=True)
        job = next(work.glob(f"outputs/runs/{name}/*/job.json")).parent
        subprocess.run([*PROGRAM, "export", job, "--out", work / name], check=True)
    for name, phase, repeat in [("original", "finetune", "1"), *((f"r{n}", "retrain", n) for n in "123")]:
        subprocess.run(
            [*PROGRAM, "export", job, "--phase", phase, "--repeat", repeat, "--out", work / name], check=True
        )


def first_verdict(tofu, work, model):
    files = ["--forget", tofu / "forget05.jsonl", "--holdout", tofu / "holdout05.jsonl", "--retain", "retain.jsonl"]
    models = ["--original", "original", "--unlearned", model, "--retrained", "r1", "r2", "r3"]
    with tempfile.TemporaryDirectory() as out:
        start, command = time.perf_counter(), [*PROGRAM, "audit", *models, *files, "--out", out, "data=qa"]
        with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, text=True) as audit:
            line, seconds = next(line for line in audit.stdout if "verdict:" in line), time.perf_counter() - start
            audit.kill()
    return seconds, line.split()[1].rstrip(".")


if __name__ == "__main__":
    tofu, work = (Path(argument).resolve() for argument in sys.argv[1:])
    work.mkdir(exist_ok=True)
    if not (work / "r3").exists():
        train(tofu, work)
    print(hardware())
    (quick, first), (slow, second) = (first_verdict(tofu, work, model) for model in ("untouched", "honest"))
    print(f"{first} after {quick:.0f} s; {second} after {slow:.0f} s, which is {slow / quick:.0f} times as long")
