"""The dry run's estimate of a job's peak memory beside the measured peak, with the job's time and its checkpoints.

    python benchmarks/footprint.py [--cases full lora 1.7B]

The rows are 64 tokens of generated stories, and a batch has four. Each phase takes four updates.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import hardware
from released import TODAY, measured
from transformers import AutoTokenizer

from unlearn_lab.data import stories

JOB = ["-m", "unlearn_lab", "model=hf", "data=text", "data.retain=retain.json", "data.forget=forget.json", "method=npo"]
JOB += ["data.max_length=64", "data.held_out_rows=0", "data.extra_rows=0", "llc=none", "logger=none", "report=false"]
JOB += ["retrain.repeats=0", "relearn.epochs=0", "unlearn.epochs=1", "unlearn.batch_size=4", "method.retain_weight=1"]
JOB += ["evaluation.max_targets=512", "evaluation.max_compared_targets=256", "trainer.device=cpu"]
TUNED = ["model.dtype=float32", "finetune.epochs=1", "finetune.batch_size=4"]
CASES = {
    "full": ("135M", TUNED),
    "lora": ("135M", [*TUNED, "finetune.lora_rank=8", "unlearn.lora_rank=8"]),
    "1.7B": ("1.7B", ["model.dtype=bfloat16", "finetune.epochs=0", "unlearn.lora_rank=8", "unlearn.lr=1e-4"]),
}


def write_rows(folder, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for role in ("retain", "forget"):
        ids = tokenizer(" ".join(stories.generate(0)[role][:60])).input_ids
        (folder / f"{role}.json").write_text(json.dumps([tokenizer.decode(ids[: 16 * 64 - 1])]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    print(hardware())
    for case in parser.parse_args().cases:
        size, more = CASES[case]
        with tempfile.TemporaryDirectory() as name:
            write_rows(folder := Path(name), model := f"HuggingFaceTB/SmolLM2-{size}-Instruct")
            job = [*JOB, f"model.name={model}", *more]
            said = subprocess.run(
                [sys.executable, *job, "--dry-run"], cwd=folder, capture_output=True, text=True, check=True
            )
            seconds, peak = measured(TODAY, folder, *job)[:2]
            largest = max(file.stat().st_size for file in folder.rglob("epoch-*")) / 2**30
        estimate = float(re.search(r"about ([\d.]+) GB", said.stdout)[1])
        print(
            f"{case}: {peak:.2f} GB, estimated at {estimate}; {seconds:.0f} s; largest checkpoint {largest:.3f} GB",
            flush=True,
        )
