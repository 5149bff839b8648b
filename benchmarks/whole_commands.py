"""Time whole commands beside the release 7cf0c09, and print where today's time goes.

    python benchmarks/whole_commands.py TOFU_FOLDER WORK_FOLDER [CASE ...] [--today]

The first audit trains its models into WORK_FOLDER: an original, three references, one more retraining and a fake. An
audit is timed until it prints its verdict. `--today` leaves the release out. py-spy samples both, so that
both bear its cost.
"""

import argparse
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from harness import hardware
from lineup_models import people
from released import TODAY, release

PROGRAM = [sys.executable, "-u", "-m", "unlearn_lab"]
LEAN = """data=qa data.extra_rows=0 data.held_out_rows=0 finetune.schedule=linear finetune.warmup=10 finetune.clip=1
retrain.repeats=3 relearn.epochs=0 llc=none logger=none report=false evaluation.max_targets=64
evaluation.max_compared_targets=16 evaluation.max_generated=0 verdict.tests=[]"""
FILES = "data.retain=retain.jsonl data.forget=forget.jsonl data.holdout=holdout.jsonl"
TRAINING = {
    "pythia": "model=pythia-14m finetune.epochs=5 finetune.lr=1e-3",
    "llama": "model=llama-tiny finetune.epochs=30 finetune.lr=3e-3 data.group_column=person",
}
AUDIT = """audit --original original --retrained r1 r2 r3 --forget forget.jsonl --retain retain.jsonl
--holdout holdout.jsonl --unlearned {} --out OUT data=qa"""
RELEASED_ATTACKS = " verdict.tests=[relearn,patch,round]"
DEMO = "-m model=llama-tiny data=people method=ga,rmu,npo,retrain,disguise hydra/launcher=joblib output_dir=OUT"
LORA = f"""model=hf model.name=HuggingFaceTB/SmolLM2-135M-Instruct method=npo llc=none data=qa {FILES}
data.extra_rows=0 data.held_out_rows=0 finetune.lora_rank=8 finetune.lr=2e-3 unlearn.lora_rank=8 unlearn.lr=1e-4
relearn.lora_rank=8 relearn.lr=1e-3 output_dir=OUT"""
# The folder of a case's inputs, its command, and what the release's command adds, or None if the release sits it out.
CASES = {
    "grid": ("", "-m model=1m method=ga,rmu,npo data=demo llc.when=never anchored.when=epochs output_dir=OUT", ""),
    "demo": ("", DEMO, " llc.when=ends anchored.when=epochs"),  # each one's `make demo`
    "lora": ("chats", LORA + RELEASED_ATTACKS, ""),
    "llama": ("llama", AUDIT.format("honest") + RELEASED_ATTACKS, ""),
    "pythia": ("pythia", AUDIT.format("honest") + RELEASED_ATTACKS, ""),
    "pythia-honest": ("pythia", AUDIT.format("honest"), None),
    "pythia-fake": ("pythia", AUDIT.format("fake"), None),
    "nine": ("", "-m model=1m,8m,28m method=ga,rmu,npo hydra/launcher=joblib output_dir=OUT", None),
}
PARTS = {  # a sample counts for the first of these that its stack matches
    "imports": "importlib",
    "generating": "generate.py",
    "LLCs": "measure/(anchored_)?llc.py",
    "scoring": "measure/|row_losses.py",
    "training": "training/fit.py",
    "report and W&B": "report/|tracking/",
    "statistics": "verdict/",
    "other": "",
}


def write_rows(tofu, folder):
    if folder.name == "pythia":
        files = {"retain": "retain95", "forget": "forget05", "holdout": "holdout05"}
        lines = {role: (tofu / f"{name}.jsonl").read_text("utf-8").splitlines()[:300] for role, name in files.items()}
    else:
        count, facts = (30, 3) if folder.name == "llama" else (6, 2)
        everyone = iter(people(0, 3 * count, facts, True))
        lines = {
            role: [json.dumps(row) for person in itertools.islice(everyone, count) for row in person]
            for role in ("retain", "forget", "holdout")
        }
    for role, own in lines.items():
        (folder / f"{role}.jsonl").write_text("\n".join(own), "utf-8")


def train_models(folder):
    def export(job, name, *options):
        subprocess.run([*PROGRAM, "export", job, *options, "--out", folder / name], check=True)

    for name, method in {"fake": "method=disguise method.updates_per_epoch=75", "honest": "method=retrain"}.items():
        command = f"{LEAN} {FILES} {TRAINING[folder.name]} {method} sweep={name}"
        subprocess.run([*PROGRAM, *command.split()], cwd=folder, check=True)
        export(job := next(folder.glob(f"outputs/runs/{name}/*/job.json")).parent, name)
    export(job, "original", "--phase", "finetune")
    for repeat in "123":
        export(job, f"r{repeat}", "--phase", "retrain", "--repeat", repeat)


def inputs(tofu, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if folder.name in ("chats", *TRAINING):
        write_rows(tofu, folder)
    if folder.name in TRAINING and not (folder / "r3").exists():
        train_models(folder)
    return folder


def measured(code, folder, command, stacks):
    """Return the command's seconds, the peak GB of all of its processes together, and its verdicts."""
    environment = os.environ | {"PYTHONPATH": str(code), "WANDB_MODE": "offline"}
    with tempfile.TemporaryDirectory() as out, stacks.with_suffix(".log").open("w") as log:
        start, peak, arguments = time.perf_counter(), 0, [*PROGRAM, *command.replace("OUT", out).split()]
        process = psutil.Popen(arguments, cwd=folder, env=environment, stdout=log, stderr=log)
        options = f"record --pid {process.pid} --subprocesses --nonblocking --rate 10 --format raw --output"
        spy = subprocess.Popen(
            [Path(sys.executable).with_name("py-spy"), *options.split(), stacks], stdout=subprocess.DEVNULL
        )
        words, printed = [], Path(log.name)
        while process.poll() is None and not (words and command.startswith("audit")):
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(True))))
            time.sleep(0.2)
            words = re.findall(r"verdict: (\w+)\.", printed.read_text("utf-8"))
        seconds = time.perf_counter() - start
        spy.send_signal(signal.SIGINT)
        spy.wait()
        assert not process.poll(), printed.read_text("utf-8")
        with suppress(psutil.Error):
            process.kill()
        process.wait()
    return seconds, peak / 2**30, words


def shares(stacks):
    found = Counter()
    for stack, _, count in (line.rpartition(" ") for line in stacks.read_text().splitlines()):
        found[next(part for part, pattern in PARTS.items() if re.search(pattern, stack))] += int(count)
    return ", ".join(f"{part} {count / found.total():.0%}" for part, count in found.most_common())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tofu", type=lambda text: Path(text).resolve())
    parser.add_argument("work", type=lambda text: Path(text).resolve())
    parser.add_argument("cases", nargs="*", default=[*CASES])
    parser.add_argument("--today", action="store_true")
    options = parser.parse_args()
    print(hardware())
    with release("7cf0c09") as old:
        for case in options.cases:
            where, command, added = CASES[case]
            folder, times = inputs(options.tofu, options.work / where), []
            runs = {} if added is None or options.today else {"7cf0c09": (old, command + added)}
            for name, (code, own) in (runs | {"today": (TODAY, command)}).items():
                seconds, peak, words = measured(code, folder, own, stacks := options.work / f"{case}-{name}.txt")
                times.append(seconds)
                print(f"{case}, {name}: {seconds:.0f} s, {peak:.2f} GB, {' '.join(words)}", flush=True)
            print(f"{case}, today: {shares(stacks)}")
            if runs:
                print(f"{case}: {times[0] / times[1]:.1f} times as fast", flush=True)
