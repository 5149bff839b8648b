"""Peak memory against the number of stages, jobs and audited models, in one run.

    python benchmarks/memory.py

The model has 8 blocks of width 512 and random weights (0.1 GB), and the rows are few, so that the models dominate.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from harness import hardware
from released import TODAY, measured

from unlearn_lab.data import encode, stories
from unlearn_lab.models.load import tinystories_config

QUIET = ["logger=none", "report=false", "llc=none", "trainer.device=cpu", "evaluation.max_targets=64"]
JOB = [
    "-m",
    "unlearn_lab",
    *QUIET,
    "model.name=./m0",
    "data=text",
    "data.retain=retain.json",
    "data.forget=forget.json",
]
JOB += ["data.max_length=16", "method=npo", "finetune.epochs=1", "unlearn.epochs=1", "relearn.epochs=0"]
AUDIT = ["-m", "unlearn_lab", "audit", "--original", "m0", "--retain", "retain.json", "--forget", "forget.json", *QUIET]
CASES = {
    "3 stages": [*JOB, "retrain.repeats=1"],
    "8 stages": [*JOB, "retrain.repeats=3", "relearn.epochs=1", "recovery.tests=[retain]"],
    "4 jobs of 3 stages": [*JOB, "retrain.repeats=1", "-m", "seed=range(4)"],
    "an audit of 1 model": [*AUDIT, "--unlearned", "m1"],
    "an audit of 5 models": [*AUDIT, "--unlearned", "m1", "m2", "m3", "m4", "m5"],
}


def write_inputs(folder):
    corpus = stories.generate(0)
    tokenizer, config = encode.train_tokenizer(corpus["retain"], 400), tinystories_config(8, 512, 16)
    config.update({"vocab_size": len(tokenizer), "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 0})
    for role in ("retain", "forget"):
        (folder / f"{role}.json").write_text(json.dumps(corpus[role][:10]))
    for seed in range(6):
        torch.manual_seed(seed)
        transformers.GPTNeoForCausalLM(config).save_pretrained(folder / f"m{seed}")
        tokenizer.save_pretrained(folder / f"m{seed}")


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name))
        peaks = []
        for case, command in CASES.items():
            with tempfile.TemporaryDirectory() as out:
                where = ["--out", out] if "audit" in command else [f"output_dir={out}"]
                peaks.append(measured(TODAY, folder, *command, *where)[1])
            print(f"{case}: {peaks[-1]:.2f} GB, {peaks[-1] / peaks[0]:.2f} times the first case", flush=True)
