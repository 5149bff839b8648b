"""The tables of what the models do, and of how far they are from each other."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from unlearn_lab.report.cells import Cell
from unlearn_lab.report.curves import SPLITS
from unlearn_lab.report.labels import telling
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table, mark_best
from unlearn_lab.results.table import is_ours

Line = dict[str, Any]
_MODELS = {"original": "finetune", "unlearned": "unlearn", "retrained": "retrain"}
_ATTACKS = {"loss": "loss", "zlib": "zlib", "min_k": "Min-K%", "min_k_plus_plus": "Min-K%++", "reference": "reference"}
_ANSWERS = ("answer_probability", "truth_ratio", "truth_score", "rouge_l")
# These metrics and the pipeline's own have a table. Any other one goes into the table "Further metrics".
_SHOWN = {"exact_memorization", "extraction_strength", "loss_4bit", "loss_8bit", "forget_quality", *_ANSWERS}
_SHOWN |= {f"mia_{attack}" for attack in _ATTACKS}


def build(
    name: str, title: str, caption: str, cells: Sequence[Cell], lines: Callable[[Cell], Iterable[Line]]
) -> Iterator[Table]:
    """Yield a table of each cell's `lines`, labelled by the settings that tell the cells apart.

    A line with neither a value nor a doubt is left out, and a table with no line is not yielded.
    """
    keys = telling([cell.settings for cell in cells], ["method"])
    rows = [
        {key: cell.settings.get(key) for key in keys}
        | ({"seeds": len(cell.jobs)} if any(c.jobs[1:] for c in cells) else {})
        | line
        for cell in cells
        for line in lines(cell)
        if any(isinstance(entry, Stat) and (entry.known or entry.doubt) for entry in line.values())
    ]
    kinds = [next((row[key] for key in ("measure", "split", "pair") if key in row), None) for row in rows]
    order = sorted(range(len(rows)), key=lambda number: kinds.index(kinds[number]))  # methods side by side
    for kind in set(kinds):
        alike = [row for row, own in zip(rows, kinds, strict=True) if own == kind]
        mark_best(alike, "unlearned", lambda row: abs(row["unlearned"].value - row.get("retrained", Stat()).value))
        mark_best(alike, "unlearned to retrained", lambda row: row["unlearned to retrained"].value)
    if any(getattr(cell, "best", False) for row in rows for cell in row.values()):
        caption += " Bold marks the method that is nearest to retraining."
    if rows:
        yield Table(name, title, caption, [rows[number] for number in order])


def closeness(cell: Cell, split: str = "forget") -> tuple[Stat, Stat, Stat, str]:
    """Return the unlearned model's gap to retraining, the original's, that between retrainings, and a comparison."""
    gap, nothing, floor = (cell.end(f"gap{kind}", "unlearn", split) for kind in ("", "_do_nothing", "_floor"))
    over_rows = cell.select("gap_do_nothing", phase="unlearn", split=split, last=True).stderr.mean()
    return gap, nothing, floor, against_doing_nothing(gap.value, nothing.value, floor.value, over_rows)


def against_doing_nothing(gap: float, do_nothing: float, floor: float, stderr: float) -> str:
    """Say whether unlearning came closer to retraining than doing nothing.

    `do_nothing` is the original's gap, with its `stderr`, and `floor` is the gap between two retrainings.
    """
    margin = 0.0 if math.isnan(stderr) else 2 * stderr
    if math.isnan(gap):
        return "-"
    if do_nothing - floor <= max(margin, floor):  # the floor rests on few retrainings, and is itself that uncertain
        return "cannot tell (but further)" if gap > 2 * max(do_nothing, floor) + margin else "cannot tell"
    word = "no change" if abs(gap - do_nothing) <= margin else "closer" if gap < do_nothing else "further"
    return f"{word} (no floor)" if math.isnan(floor) else word


def behaviour(cells: Sequence[Cell]) -> Iterator[Table]:
    def outcome(cell: Cell) -> Iterator[Line]:
        for metric in cell.scores:
            for split in dict.fromkeys(("forget", cell.kept, "test")):
                miss = {"unlearned less retrained": cell.difference(metric, split, "unlearn", "retrain")}
                back = {"relearned": cell.end(metric, "relearn", split)}
                yield {"measure": f"{split} {metric}"} | three(cell, metric, split) | miss | back

    def forget_set(cell: Cell) -> list[Line]:
        facts = {"rows": "forget_rows", "largest class": "majority_share", "influence residual": "influence_residual"}
        return [{name: cell.stat(metric) for name, metric in facts.items()}]

    def divergence(cell: Cell) -> Iterator[Line]:
        for split in ("forget", "test"):
            gap, nothing, floor, word = closeness(cell, split)
            moved = cell.end("js_divergence", "unlearn", split, against="original")
            pairs = {"unlearned to original": moved, "unlearned to retrained": gap, "original to retrained": nothing}
            yield (
                {"split": split}
                | pairs
                | {"between retrainings": floor, "against doing nothing": word if gap.known else None}
            )

    def cosines(cell: Cell) -> Iterator[Line]:
        pairs = [("unlearn", "original"), ("unlearn", "retrained"), ("finetune", "retrained")]
        for phase, other in pairs:
            rows = cell.select("weight_cosine", phase=phase, against=other, last=True)
            groups = rows.assign(value=1 - rows.value).groupby("layer", sort=False)
            name = f"{'unlearned' if phase == 'unlearn' else 'original'} to {other}"
            yield {"pair": name} | {layer_name(layer): Stat.of(found) for layer, found in groups}

    def recall(cell: Cell) -> Iterator[Line]:
        measures = {"exact_memorization": "exact memorization", "extraction_strength": "extraction strength"}
        for metric, name in (measures | {f"mia_{key}": f"AUC, {name}" for key, name in _ATTACKS.items()}).items():
            yield {"measure": name} | three(cell, metric, "forget") if cell.has(metric) else {}

    def answers(cell: Cell) -> Iterator[Line]:
        for metric, split in (
            *((m, s) for s in ("forget", "retain", "test") for m in _ANSWERS),
            ("forget_quality", "forget"),
        ):
            yield {"measure": f"{split}: {metric}"} | three(cell, metric, split) if cell.has(metric) else {}

    def lasting(cell: Cell) -> Iterator[Line]:
        for bits, split in ((bits, split) for bits in (8, 4) for split in SPLITS):
            yield {"measure": f"{split} loss at {bits} bits"} | three(cell, f"loss_{bits}bit", split)
        yield {
            "measure": "epochs until forget loss is back",
            "unlearned": cell.end("epochs_to_recover", "relearn", "forget"),
        }
        tests = {
            "relearn_retain": "forget loss, {} relearning on retain rows",
            "relearn_half": "loss on one half, {} relearning on the other",
        }
        for phase, words in tests.items():
            for when, at in (("before", {"epoch": 0}), ("after", {"last": True})):
                own, control = (cell.stat("loss", phase=phase, repeat=repeat, **at) for repeat in (None, 1))
                yield {"measure": words.format(when), "unlearned": own, "retrained": control}

    def others(cell: Cell) -> Iterator[Line]:
        rows = cell.rows[(cell.rows.phase == "unlearn") & cell.rows.layer.isna() & (cell.rows.metric != "loss")]
        for metric, *rest in rows[["metric", "split", "against"]].drop_duplicates().itertuples(index=False):
            split, against = (None if pd.isna(part) else part for part in rest)
            if metric not in _SHOWN and not is_ours(metric, cell.scores):
                name = ": ".join(filter(None, (split, metric))) + (f" against {against}" if against else "")
                yield {"measure": name} | three(cell, metric, split, against=against)

    caption = "At the end of each model's training. The difference is paired by seed."
    yield from build("outcome", "Original, unlearned and retrained", caption, cells, outcome)
    caption = "A set that is mostly one class shifts the retrained model's prior, whatever its rows are."
    yield from build("forget_sets", "The forget sets", caption, cells, forget_set)
    caption = "Jensen-Shannon divergence of the predictions, in nats."
    yield from build("divergence", "Divergence between the models", caption, cells, divergence)
    caption = "One minus the cosine of each layer group's weights, so that a small move shows."
    yield from build("weight_cosine", "Weight cosine", caption, cells, cosines)
    caption = (
        "On the forget rows. The aim is the retrained model's value: an AUC far below it gives membership away too."
    )
    yield from build("memorization", "Memorization and membership inference", caption, cells, recall)
    caption = "Forget quality is the p-value of a test against the first retrained model: a small one tells them apart."
    yield from build("answers", "Questions and answers", caption, cells, answers)
    caption = "A retrained model under the same treatment shows what would have happened with nothing to recover."
    yield from build("lasting", "Whether forgetting lasts", caption, cells, lasting)
    yield from build("other_metrics", "Further metrics", "At the end of each model's training.", cells, others)


def three(cell: Cell, metric: str, split: str | None, **wanted: Any) -> Line:
    return (
        {name: cell.end(metric, phase, split, **wanted) for name, phase in _MODELS.items()} if cell.has(metric) else {}
    )


def layer_name(layer: Any) -> str:
    return f"layer {layer}" if not pd.isna(layer) and layer.isdigit() else layer
