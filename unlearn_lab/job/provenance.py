"""What a job's record says of its origins: the versions, the code, the base and the data."""

import platform
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from unlearn_lab.config.additions import without_additions
from unlearn_lab.job.bases import remember
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.stage import input_digests
from unlearn_lab.store.code import imported_by
from unlearn_lab.store.entries import Step
from unlearn_lab.store.files import digest

_PACKAGES = (
    "unlearn-lab",
    "torch",
    "pytorch-lightning",
    "transformers",
    "datasets",
    "devinterp",
    "hydra-core",
    "numpy",
)


def provenance(setup: Setup) -> dict[str, Any]:
    """Describe the job's origins for its record. The report averages seeds only where all but the versions are equal.

    This also writes into the store what `export` and later releases need to know of the base.
    """
    inputs = setup.inputs
    remember(inputs, setup.store.root)
    return {
        "versions": _versions(),
        "device": setup.device.type,
        "precision": setup.precision,
        "code": code_of(setup),
        "corrections": sorted({name for names in setup.store.corrections.values() for name in names}),
        "base": inputs.base.digest,
        "published": [part and part.weights_digest for part in (inputs.encoder, inputs.base)],
        "architecture": None if setup.job.model.pretrained else _keep_architecture(setup),
        "classes": inputs.classes,
        "commits": inputs.base.commits | inputs.commits,
        "questions": setup.questions.digest,
        "requested": digest(setup.requested),
        "data": {
            role: {"documents": len(inputs.documents[role]), "rows": len(rows), "digest": rows.digest}
            for role, rows in inputs.tokens.items()
        },
    }


def code_of(setup: Setup) -> dict[str, str]:
    """Return two digests: of the method's code with the files that it reads, and of the rest of the job's code."""
    method = setup.code(setup.method.__module__)
    if files := input_digests(setup.method, setup.arguments):
        method = digest([method, files])
    counted = without_additions(setup.job.metrics, "metrics")
    metrics = (metric.__module__ for name, metric in setup.metrics.items() if name in counted)
    shared = ("unlearn_lab.phases.training", "unlearn_lab.geometry.llc", *metrics)
    return {"method": method, "rest": setup.code(*shared, callers=_pipeline(setup.store.command))}


@lru_cache(maxsize=1)
def _pipeline(_command: str) -> tuple[str, ...]:
    return imported_by("unlearn_lab.pipeline")


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {package: version(package) for package in _PACKAGES}


def _keep_architecture(setup: Setup) -> str:
    """Store the config and the tokenizer of a base that the job pretrains, and return the entry's name."""
    base, tokenizer = setup.inputs.base, setup.inputs.tokenizer

    def compute(folder: Path) -> None:
        base.template.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    step = Step("architecture", {"base": base.digest, "tokenizer": digest(tokenizer.get_vocab())}, compute)
    setup.store.get(step)
    return setup.store.name(step)
