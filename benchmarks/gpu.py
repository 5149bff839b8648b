"""Speed and peak memory on a GPU, beside the dry run's estimate. It needs no network, and `make test-gpu` runs it.

    python benchmarks/gpu.py [--device cuda] [--shapes small 1B]

Each model has random weights in bfloat16. Each job unlearns 16 rows of about 250 tokens with NPO, in batches of four
forget and four retain rows, and is judged with a short relearning attack.
"""

import argparse
import contextlib
import io
import json
import re
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf
from lineup_models import people, tokenizer

from unlearn_lab import cli

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"small": ((256, 768, 4, 4, 4), 8192), "1B": ((2048, 8192, 16, 32, 8), 128_256)}  # the last is Llama-3.2-1B's
JOB = ["model=hf", "data=qa", "method=npo", "method.retain_weight=1", "finetune.epochs=0", "relearn.epochs=0"]
JOB += ["unlearn.epochs=1", "unlearn.batch_size=4", "llc=none", "logger=none", "report=false", "verdict.always=true"]
JOB += ["verdict.steps=1", "verdict.batch_size=8", "verdict.tests=[relearn,round]", "evaluation.max_generated=4"]


def write_inputs(folder, shape):
    everyone = [row | {"answer": " ".join([row["answer"]] * 240)} for one in people(0, 24, 1, True) for row in one]
    roles = {"retain": everyone[:16], "forget": everyone[16:32], "holdout": everyone[32:]}
    for role, rows in roles.items():
        (folder / f"{role}.json").write_text(json.dumps(rows))
    sizes, vocabulary = SHAPES[shape]
    config = hf.LlamaConfig(**dict(zip(SIZES, sizes, strict=True)), vocab_size=vocabulary, tie_word_embeddings=True)
    for part in (hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer(everyone)):
        part.save_pretrained(folder / "model")
    return [f"model.name={folder / 'model'}", *(f"data.{role}={folder / role}.json" for role in roles)]


def said_by(*arguments):
    with contextlib.redirect_stdout(said := io.StringIO()):
        status = cli.main(arguments)
    assert status == 0, said.getvalue()
    return said.getvalue()


def peak_gb(device):
    """On a CPU this is the most that the process has ever held, and on Apple's GPU what its allocator still holds."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (torch.cuda.max_memory_reserved() if device == "cuda" else torch.mps.driver_allocated_memory()) / 2**30


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=getattr(torch.accelerator.current_accelerator(True), "type", None))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    if not (device := (options := parser.parse_args()).device):
        parser.exit(message="There is no GPU, so nothing is timed.\n")
    hf.utils.logging.disable_progress_bar()
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as name:
            files = write_inputs(folder := Path(name), shape)
            for rank in (8, "null")[: 1 if shape == "1B" else 2]:
                job = [
                    *JOB,
                    *files,
                    f"unlearn.lora_rank={rank}",
                    f"trainer.device={device}",
                    f"output_dir={folder}/{rank}",
                ]
                estimate = re.search(r"about ([\d.]+ GB)", said_by(*job, "--dry-run"))[1]
                if device == "cuda":
                    torch.cuda.empty_cache()
                    torch.cuda.reset_peak_memory_stats()
                start, _ = time.perf_counter(), said_by(*job)
                seconds = json.loads(next(folder.glob(f"{rank}/runs/*/*/job.json")).read_text())["seconds"]["unlearn"]
                print(
                    f"{shape}, LoRA rank {rank}, on {device}: {time.perf_counter() - start:.0f} s in all, and "
                    f"{32 / seconds:.1f} rows a second in unlearning; "
                    f"peak {peak_gb(device):.1f} GB, estimated at {estimate}",
                    flush=True,
                )
