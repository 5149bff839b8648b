"""Time a fine-tuning phase beside a plain PyTorch loop over the same batches, and that loop under torch.compile.

    python benchmarks/training.py [tiny] [135M]

Our time is all that the pipeline spends on the stage, with loading the model and saving and hashing its checkpoint.
The rows begin differently, so they share no tokens.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from harness import hardware

from unlearn_lab import pipeline, terminal
from unlearn_lab.job.prepare import prepare
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.training.stage import checkpoint_of

BATCH = 8
CASES = {  # the model, and the rows of each of the two files
    "tiny": ("model=llama-tiny pretrain.epochs=1", 3000),
    "135M": ("model=hf model.name=HuggingFaceTB/SmolLM2-135M-Instruct model.dtype=float32", 80),
}
WORDS = [
    "cat",
    "dog",
    "hare",
    "mole",
    "newt",
    "owl",
    "pig",
    "ram",
    "sat",
    "ran",
    "hid",
    "fell",
    "near",
    "under",
    "the",
    "a",
    "big",
    "old",
    "red",
    "barn",
    "hill",
]


def planned(folder, model, count):
    rng, files = random.Random(0), []
    for role in ("forget", "retain"):
        rows = [
            {
                "question": " ".join(rng.choices(WORDS, k=4)),
                "answer": " ".join(rng.choices(WORDS, k=rng.randint(20, 28))),
            }
            for _ in range(count)
        ]
        (path := folder / f"{role}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files.append(f"data.{role}={path}")
    own = f"data=qa data.extra_rows=0 data.held_out_rows=0 finetune.epochs=1 finetune.batch_size={BATCH} llc=none"
    (job,) = jobs_of(
        parse([*model.split(), *own.split(), *files, "data.template={question}: {answer}", f"output_dir={folder}"])
    )
    return pipeline.plan(prepare(job, "benchmark"))


def plain_loop(plan, compiled=False):
    model = plan.splits.setup.load_plain(checkpoint_of(plan.base), shared=False).train()
    rows, optimizer = (
        plan.splits.rows("forget") + plan.splits.rows("retain"),
        torch.optim.AdamW(model.parameters(), 5e-5, fused=True),
    )
    start, forward = time.perf_counter(), torch.compile(model, dynamic=True) if compiled else model
    for index in torch.randperm(len(rows)).split(BATCH):
        forward(**rows.batch(index), use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(hardware())
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as name, terminal.calm():
            plan = planned(Path(name), *CASES[case])
            pipeline.train_unmeasured(plan, with_original=False)
            plain, began = plain_loop(plan), time.perf_counter()
            pipeline.train_all(plan.original)
            ours = time.perf_counter() - began
            print(f"{case}: plain {plain:.1f} s, ours {ours:.1f} s, ratio {ours / plain:.2f}", flush=True)
            if case == "tiny":
                first, second = plain_loop(plan, True), plain_loop(plan, True)
                print(f"{case}: the plain loop compiled takes {first:.1f} s at first, and then {second:.1f} s")
