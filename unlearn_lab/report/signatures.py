"""Tables of Local Learning Coefficients (LLCs), and of their summaries from "The Geometry of Forgetting".

The cells that each function takes must share their sampling settings.
"""

import itertools
from collections.abc import Iterator, Sequence

from unlearn_lab.report.cells import Cell
from unlearn_lab.report.curves import SPLITS
from unlearn_lab.report.stat import Stat
from unlearn_lab.report.table_formats import Table
from unlearn_lab.report.tables import Line, build, layer_name, three
from unlearn_lab.results.table import PHASES


def anchored(cells: Sequence[Cell]) -> Iterator[Table]:
    def lines(cell: Cell) -> Iterator[Line]:
        for split in cell.sampled:
            for layer in cell.select("llc_anchored").layer.unique():
                closed = {"closed form, unlearned": cell.end("llc_quadratic", "unlearn", split, layer=layer)}
                found = three(cell, "llc_anchored", split, layer=layer) | closed
                yield {"measure": f"{split}, {layer_name(layer)}"} | found
            yield {"measure": f"{split}, entropy in nats"} | three(cell, "anchored_entropy", split)

    used = sorted({value for cell in cells for value in cell.select("anchored_localization").value})
    caption = (
        f"At the end of each model's training, at a localization of {' or '.join(f'{value:g}' for value in used)}. "
        + "Each original has its own, and a value falls as the localization rises. " * (len(used) > 1)
        + "The closed form is what the LLC would be if the divergence were the quadratic that was fitted to it."
    )
    yield from build("llc_anchored", "The anchored LLC and the entropy of the predictions", caption, cells, lines)


def of_the_paper(cells: Sequence[Cell]) -> Iterator[Table]:
    """Tabulate how the paper's LLC changed in each phase, and rebuild that paper's Tables 1 to 4."""

    def changes(cell: Cell) -> Iterator[Line]:
        parts = {"LLC": "llc_change", "descent": "llc_descent_change", "LLC less descent": "llc_net_change"}
        for split, (before, phase) in itertools.product(cell.sampled, itertools.pairwise(PHASES)):
            found = {name: cell.end(metric, phase, split) for name, metric in parts.items()}
            yield {"measure": f"{split}, over {phase}", "loss": cell.difference("loss", split, phase, before)} | found

    def sensitivity(cell: Cell) -> list[Line]:
        return [{split: cell.stat("sensitivity", split=split) for split in SPLITS}]

    def distance(cell: Cell) -> Iterator[Line]:
        kinds = {"unlearned to retrained": "", "original to retrained": "_do_nothing", "between retrainings": "_floor"}
        for split in SPLITS if cell.has("llc_gap") else ():
            yield {"split": split} | {
                name: cell.end(f"llc_gap{kind}", "unlearn", split) for name, kind in kinds.items()
            }

    caption = (
        "The change in the whole model since the end of the phase before. The descent is the part of the LLC that "
        "chains with no noise give too."
    )
    yield from build("llc_change", "Change in loss and LLC over each phase", caption, cells, changes)
    caption = (
        "The normalised LLC's mean change from epoch to epoch, divided by that of the normalised loss. Near 1, the LLC "
        "moves as much as the loss does."
    )
    yield from build("sensitivity", "How closely the LLC follows the loss (sensitivity)", caption, cells, sensitivity)
    yield from of_profiles(cells, "")
    caption = "The root mean square difference of the per-layer LLCs."
    yield from build("llc_distance", "Distance between LLC profiles", caption, cells, distance)


def of_profiles(cells: Sequence[Cell], ending: str) -> Iterator[Table]:
    """Tabulate sigma, rho and the geometric selectivity index (GSI) for the metrics with the suffix `ending`."""

    def sigma(cell: Cell) -> Iterator[Line]:
        for split in SPLITS if cell.has(f"sigma{ending}") else ():
            floors = cell.select(f"sigma_floor{ending}", split=split).groupby("phase").value.mean()
            found = {phase: cell.end(f"sigma{ending}", phase, split) for phase in PHASES}
            yield {"split": split} | found | {"noise floor at finetune": Stat(floors.get("finetune", float("nan")))}

    def rho(cell: Cell) -> list[Line]:
        return [{split: cell.stat(f"rho{ending}", split=split, phase="relearn") for split in SPLITS}]

    def gsi(cell: Cell) -> list[Line]:
        return [{"log GSI": cell.end(f"log_gsi{ending}", "unlearn")} if cell.has(f"sigma{ending}") else {}]

    caption = "The spread of the LLCs across layers, averaged over a phase. The chains' noise alone gives the floor."
    yield from build(f"sigma{ending}", "The spread across layers (sigma)", caption, cells, sigma)
    caption = "Spearman's correlation of the profiles after fine-tuning and after relearning."
    yield from build(f"rho{ending}", "Whether the layers keep their order (rho)", caption, cells, rho)
    caption = "Above 0, unlearning spread the layers more on retain rows than on forget rows."
    yield from build(f"log_gsi{ending}", "The geometric selectivity index (GSI)", caption, cells, gsi)
