"""Lists the bugs that gave wrong results in an earlier release. Each changes the store keys of the jobs that it hit.

A bug in reading or tokenising needs no entry, since the rows are in every key. docs/upgrading.md explains each one.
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
    """One fixed bug. In a job that it `touches`, the steps of these `kinds` and all after them are computed again."""

    kinds: tuple[str, ...]
    touches: Callable[[Setup], bool]


def _accumulates(setup: Setup) -> bool:
    return setup.job.trainer.accumulate_grad_batches > 1


def _has_unlike_blocks(setup: Setup) -> bool:
    """Tell whether the blocks are of several classes. The first release then found none, or took experts for them."""
    return len({type(block) for block in blocks(setup.inputs.base.template)}) > 1


def _edits_a_matrix_that_was_mistaken(setup: Setup) -> bool:
    """Tell whether the method edits an MLP's output matrix that the first release got wrong in this model.

    That release took the block's matrix with the widest input, even if it belonged to the attention.
    """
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
    """Tell whether the first release rounded the wrong weights: it took all 2-D tensors, and no experts' 3-D ones."""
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
    """Map each kind of step to the names of the corrections that apply to it in this job."""
    found: dict[str, list[str]] = {}
    for name, correction in sorted(CORRECTIONS.items()):
        for kind in correction.kinds if correction.touches(setup) else ():
            found.setdefault(kind, []).append(name)
    return found
