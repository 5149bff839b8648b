"""What a job's record says of its origins: the versions, the code, the base and the data."""

import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from unlearn_lab.job.base_digests import remember
from unlearn_lab.job.plugins import input_digests, input_files
from unlearn_lab.job.setup import Setup
from unlearn_lab.job.splits import Splits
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


def provenance(splits: Splits) -> dict[str, Any]:
    """Describe the job's origins for its record. The report averages seeds only where all but the versions are equal.

    This also writes into the store what `export` and later releases need to know of the base.
    """
    setup = splits.setup
    inputs, codes, store = setup.inputs, own_code(setup), setup.store
    remember(inputs, store.root)
    return {
        "versions": versions(),
        "device": setup.device.type,
        "precision": setup.precision,
        "code": {part: own for part, (own, _) in codes.items()},
        "same_code": store.earlier.same_code(codes) if store.earlier else {},
        "first_release_faults": [*store.earlier.faults] if store.earlier else [],
        "corrections": store.raised,  # this list grows as the job runs
        # Set only where the checks have changed which rows membership inference reads.
        "holdout": f"{splits.members_against}" if _was_changed(splits) else None,
        "base": inputs.base.digest,
        "published": [part and part.weights_digest for part in (inputs.encoder, inputs.base)],
        "architecture": None if setup.job.model.pretrained else _keep_architecture(setup),
        "classes": [*inputs.task.classes] or None,
        "commits": inputs.base.commits | inputs.commits,
        "questions": setup.questions.digest,
        "requested": digest(setup.requested),
        "data": {
            role: {"documents": len(inputs.documents[role]), "rows": len(rows), "digest": rows.digest}
            for role, rows in inputs.tokens.items()
        },
    }


def _was_changed(splits: Splits) -> bool:
    usual = ("holdout", "forget_test" if splits.setup.job.corpus else "test")
    return splits.members_against != next(filter(splits.has, usual), None)


def own_code(setup: Setup) -> dict[str, tuple[str, list[Path]]]:
    """Hash the user's own code and files, behind the `method` and behind the `rest`, and list those files too."""
    method, metrics = setup.code(setup.method), [*map(setup.code, setup.metrics.values())]
    found = {
        "method": (
            [*method.digests, *input_digests(setup.method, setup.arguments)],
            [*method.files, *input_files(setup.method, setup.arguments)],
        ),
        "rest": (
            sorted({own for code in metrics for own in code.digests}),
            [f for code in metrics for f in code.files],
        ),
    }
    return {part: (digest(hashes) if hashes else "", files) for part, (hashes, files) in found.items()}


@cache
def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {package: version(package) for package in _PACKAGES}


def _keep_architecture(setup: Setup) -> str:
    """Store the config and the tokenizer of a base that the job pretrains, and return the entry's name."""
    base, tokenizer = setup.inputs.base, setup.inputs.tokenizer

    def compute(folder: Path) -> None:
        base.template.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    step = Step(
        "architecture", "architecture", 1, {"base": base.digest, "tokenizer": digest(tokenizer.get_vocab())}, compute
    )
    setup.store.get(step)
    return setup.store.name(step)
