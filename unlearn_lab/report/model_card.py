"""Writes what an export says of itself: what its weights are, and whether the job's verdict is about them."""

import re
from pathlib import PurePath
from typing import NamedTuple

from unlearn_lab.results.load import StoredJob
from unlearn_lab.verdict.load import verdict_of


class Written(NamedTuple):
    """Describes the exported weights. They are `rounded` if they differ from those that the job measured."""

    what: str
    adapter: bool = False
    rounded: bool = False


def verdict_lines(job: StoredJob, checkpoint: str, written: Written) -> list[str]:
    """Give the verdict on the exported checkpoint, which is named as in `unlearn/2`, or say why it has none."""
    last = f"unlearn/{job.record['settings']['unlearn']['epochs']}"
    if checkpoint != last:
        saw = " This one was trained on the forget rows." * checkpoint.startswith(("finetune", "relearn"))
        return [f"These weights have no verdict, since a job judges only the model at the end of unlearning.{saw}"]
    verdict = verdict_of(job)
    if written.rounded:
        return [
            "These weights have no verdict. Rounding to 16 bits has changed them, which can undo unlearning.",
            f"The exact weights, which an export without --no-float32 has, are {verdict.word}. {verdict.because}",
        ]
    caution = "The verdict is about the merged model. Whoever has this adapter can take the unlearning off again."
    proof = "no_trace means that these tests found nothing. It is no proof."
    return [
        f"Verdict: {verdict.word}. {verdict.because}",
        *[proof] * (verdict.word == "no_trace"),
        *[caution] * written.adapter,
    ]


def model_card(job: StoredJob, checkpoint: str, written: Written, verdict: list[str]) -> str:
    """Write the README.md that the Hugging Face Hub shows for a model. It holds no row, and no path to one."""
    record = job.record
    facts = {
        "Started from": PurePath(record["settings"]["model"]["name"]).name
        if record["settings"]["model"]["pretrained"]
        else "a base that the job pretrained",
        "Method": record["choices"]["method"],
        "Checkpoint": checkpoint.replace("/", ", epoch "),
        "Weights": written.what.partition(" for ")[0],
        "Job": job.name,
        "Version of unlearn_lab": record["provenance"]["versions"]["unlearn-lab"],
    }
    lines = [f"---\nlibrary_name: {'peft' if written.adapter else 'transformers'}\ntags: [unlearning]\n---"]
    lines += ["# Did this model really forget?", *(re.sub(r"([<>\[\]`*])", r"\\\1", line) for line in verdict)]
    inert = {name: re.sub(r"[`\s]", " ", str(value)) for name, value in facts.items()}
    lines.append("\n".join(f"- {name}: `{value}`" for name, value in inert.items()))
    return "\n\n".join(lines) + "\n"
