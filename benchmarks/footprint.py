"""The dry run's estimate of a job's peak memory beside the measured peak, with the job's time and its checkpoints.

    python benchmarks/footprint.py [--cases full lora 1.7B vocabulary]

The first three cases have rows of 64 tokens of generated stories, in batches of four. Each phase takes four updates.
The last is a default job on questions, on a model of width 64 with Gemma 3's vocabulary, with a GPU's sizes of passes.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers as hf
from harness import hardware
from lineup_models import people, tokenizer
from released import TODAY, measured

from unlearn_lab.data import stories

FILES = ["model=hf", "data.retain=retain.json", "data.forget=forget.json", "logger=none", "report=false"]
JOB = ["-m", "unlearn_lab", *FILES, "data=text", "method=npo", "data.max_length=64", "data.held_out_rows=0"]
JOB += ["data.extra_rows=0", "llc=none", "retrain.repeats=0", "relearn.epochs=0", "unlearn.epochs=1"]
JOB += ["unlearn.batch_size=4", "method.retain_weight=1", "trainer.device=cpu"]
JOB += ["evaluation.max_targets=512", "evaluation.max_compared_targets=256"]
TUNED = ["model.dtype=float32", "finetune.epochs=1", "finetune.batch_size=4"]
LARGE = ["model.dtype=bfloat16", "finetune.epochs=0", "unlearn.lora_rank=8", "unlearn.lr=1e-4", "verdict.batch_size=8"]
LARGE += ["trainer.activation_checkpointing=true"]
CASES = {
    "full": ("135M", TUNED),
    "lora": ("135M", [*TUNED, "finetune.lora_rank=8", "unlearn.lora_rank=8"]),
    "1.7B": ("1.7B", LARGE),
}
# These repeat the same passes less often.
FEWER_REPEATS = [
    "llc=quick",
    "llc.when=ends",
    "llc.splits=[forget]",
    "retrain.repeats=1",
    "relearn.epochs=0",
    "verdict.steps=2",
]
AS_ON_A_GPU = "from unlearn_lab import cli; import unlearn_lab.models.pass_sizes as s; s.CPU = s.GPU; cli.main()"


def published(folder, size, more):
    own = hf.AutoTokenizer.from_pretrained(model := f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    for role in ("retain", "forget"):
        ids = own(" ".join(stories.generate(0)[role][:60])).input_ids
        (folder / f"{role}.json").write_text(json.dumps([own.decode(ids[: 16 * 64 - 1])]))
    return [*JOB, f"model.name={model}", *more]


def vocabulary(folder):
    everyone = [row for person in people(0, 20, 3, questions=True) for row in person]
    for role, rows in (("retain", everyone[:60]), ("forget", everyone[60:])):
        (folder / f"{role}.json").write_text(json.dumps(rows))
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.LlamaConfig(**shape, vocab_size=262_144, tie_word_embeddings=True)
    for part in (hf.LlamaForCausalLM(config), tokenizer(everyone)):
        part.save_pretrained(folder / "model")
    job = ["-c", AS_ON_A_GPU, *FILES, "model.name=./model", "data=qa", "trainer.device=cpu", "verdict.always=true"]
    return [*job, *FEWER_REPEATS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "vocabulary"], default=[*CASES, "vocabulary"])
    print(hardware())
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            job = published(folder, *CASES[case]) if case in CASES else vocabulary(folder)
            said = subprocess.run(
                [sys.executable, *job, "--dry-run"], cwd=folder, capture_output=True, text=True, check=True
            )
            seconds, peak = measured(TODAY, folder, *job)[:2]
            largest = max(file.stat().st_size for file in folder.rglob("epoch-*")) / 2**30
        estimate = re.search(r"about ([\d.]+ GB).*(\(in .*?\))", said.stdout).expand(r"\1 \2")
        print(
            f"{case}: {peak:.2f} GB, estimated at {estimate}; {seconds:.0f} s; largest checkpoint {largest:.3f} GB",
            flush=True,
        )
