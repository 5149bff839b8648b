"""The attacks that swap one block's output between a model and the original."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from unlearn_lab.attacks.attack import Attack, Values
from unlearn_lab.evaluation.row_losses import row_losses
from unlearn_lab.measure.stored import Measured, stored
from unlearn_lab.models.base import Checkpoint
from unlearn_lab.models.blocks import blocks
from unlearn_lab.store.code import version_of
from unlearn_lab.store.files import arrays_in
from unlearn_lab.training.stage import Stage, checkpoint_of
from unlearn_lab.verdict.case import OUTPUTS

DIGEST = "1453f7c95a000602"
MOST_BLOCKS = 4


class PatchForward(Attack):
    """Puts the output of one of the model's blocks into the original, whose upper blocks read out what is left."""

    name, phrase, noun = "patch_forward", "patching its blocks into the original", "patching"
    margin, clears, control, needs_references = 0.07, True, OUTPUTS, True

    def obstacle(self) -> str | None:
        if self.setup.inputs.task.classifies and "unseen" not in self.compared:
            return "a holdout, for a classifier"
        return super().obstacle() or (None if self.depth else "a model with blocks")

    @property
    def depth(self) -> int:
        return len(blocks(self.setup.inputs.base.template))

    def way(self, own: Checkpoint, original: Checkpoint) -> tuple[Checkpoint, Checkpoint, list[int]]:
        """Return the model that runs, the one that gives a block's output, and the blocks, counted from one."""
        return original, own, sorted({round(block) for block in np.linspace(1, self.depth, MOST_BLOCKS)})

    def values(self, stage: Stage) -> Iterator[Values]:
        if stage is self.targets.original:
            return
        setup, (host, donor, numbers) = self.setup, self.way(checkpoint_of(stage), checkpoint_of(self.targets.original))

        def compute(folder: Path) -> None:
            task, (model, other) = setup.inputs.task.sharing(), setup.load_pair(host, donor)
            found = (np.stack([row_losses(model, task, rows, other, block) for block in numbers]) for rows in self.rows)
            np.savez(folder / "losses.npz", *found)

        key = {"parts": [rows.digest for rows in self.rows], "donor": donor.digest, "blocks": numbers}
        entry = stored(
            setup, "patches", version_of(type(self)), Measured(host, code=setup.code(type(self))), key, compute
        )
        for block, *losses in zip(numbers, *arrays_in(entry.file("losses.npz")), strict=True):
            yield from self.of_compared(losses, block)


class PatchBackward(PatchForward):
    """Puts the output of one of the original's lower blocks into the model.

    An upper block of the original already holds the answer, which any model with the same head would read out.
    """

    name, phrase = "patch_backward", "patching the original's blocks into it"

    def way(self, own: Checkpoint, original: Checkpoint) -> tuple[Checkpoint, Checkpoint, list[int]]:
        *_, numbers = super().way(own, original)
        return own, original, [block for block in numbers if 2 * block <= self.depth] or numbers
