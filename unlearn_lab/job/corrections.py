"""The results that a release has corrected. Each correction changes the keys of the jobs that its fault touched.

A fault in reading or tokenising needs no entry, since the rows are in every key. docs/upgrading.md explains each one.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from unlearn_lab.errors import UserError
from unlearn_lab.job.setup import Setup
from unlearn_lab.methods.rmu import RMU
from unlearn_lab.models.blocks import blocks, fan_in, matrices, mlp_outputs
from unlearn_lab.store.source import running_source


@dataclass(frozen=True)
class Correction:
    """In a job that the fault `touches`, the steps of these `kinds` are computed again, with all that follows."""

    kinds: tuple[str, ...]
    touches: Callable[[Setup], bool]


def _accumulates(setup: Setup) -> bool:
    return setup.job.trainer.accumulate_grad_batches > 1


def _has_unlike_blocks(setup: Setup) -> bool:
    """The first release found no blocks in such a model, or took a list of experts for them."""
    return len({type(block) for block in blocks(setup.inputs.base.template)}) > 1


def _edits_a_matrix_that_was_mistaken(setup: Setup) -> bool:
    """The first release took the matrix with the widest input for an MLP's output, even one of the attention."""
    if mlp_outputs.__module__ not in running_source(setup.method.__module__).imports and not issubclass(
        setup.method, RMU
    ):
        return False
    for block in blocks(setup.inputs.base.template):
        widths = {name: fan_in(block, name) for name, weight in block.named_parameters() if weight.ndim == 2}
        widest = [name for name in widths if widths[name] == max(widths.values())]
        with suppress(UserError):
            if len(widest) == 1 and widest != list(mlp_outputs(block)):
                return True
    return _has_unlike_blocks(setup)


def _rounded_other_weights(setup: Setup) -> bool:
    """The first release rounded each tensor of two axes, and so missed the experts that share one of three."""
    return any(
        {name for name, weight in block.named_parameters() if weight.ndim == 2} != set(matrices(block))
        for block in blocks(setup.inputs.base.template)
    )


def _trains_a_head_in_bfloat16(setup: Setup) -> bool:
    return setup.precision == "bf16-mixed" and not setup.inputs.task.classifies


def _samples_a_head_in_bfloat16(setup: Setup) -> bool:
    return setup.job.llc.precision == "bf16" and not setup.inputs.task.classifies


_STAGES = ("pretrain", "finetune", "retrain", "helper", "unlearn", "relearn")
CORRECTIONS = {
    "accumulation": Correction(_STAGES, _accumulates),
    "bf16_head": Correction((*_STAGES, "recovery"), _trains_a_head_in_bfloat16),
    "bf16_llc_head": Correction(("llc",), _samples_a_head_in_bfloat16),
    "blocks": Correction(("evaluation", "llc"), _has_unlike_blocks),
    "mlp_output": Correction(("unlearn",), _edits_a_matrix_that_was_mistaken),
    "rounding": Correction(("evaluation",), _rounded_other_weights),
}


def corrections_for(setup: Setup) -> dict[str, list[str]]:
    """The names of the corrections that apply to the job, by the kind of step."""
    found: dict[str, list[str]] = {}
    for name, correction in sorted(CORRECTIONS.items()):
        for kind in correction.kinds if correction.touches(setup) else ():
            found.setdefault(kind, []).append(name)
    return found
