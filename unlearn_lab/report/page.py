"""The report: which figures and tables a set of jobs gets, and the page that holds them."""

import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from PIL import Image

from unlearn_lab import terminal
from unlearn_lab.errors import QUOTED, writing
from unlearn_lab.report import curves, layers, predictors, retraining, signatures, tables
from unlearn_lab.report.answers import answers_of, evidence_of, headline
from unlearn_lab.report.background import background_of
from unlearn_lab.report.cells import OF_THE_METHOD, Cell, all_but, cells_of, grouped, only
from unlearn_lab.report.drawing import STYLE, Palette, Plot
from unlearn_lab.report.error_rates import error_rates
from unlearn_lab.report.figure_files import png_of, rendered
from unlearn_lab.report.health import health_of
from unlearn_lab.report.labels import names, titles
from unlearn_lab.report.leaderboard import leaderboard
from unlearn_lab.report.price import price
from unlearn_lab.report.recovery import recovery
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.load import StoredJob, job_folders, stored_jobs
from unlearn_lab.results.record import ENDED
from unlearn_lab.results.table import ANCHORED
from unlearn_lab.store.written import publish
from unlearn_lab.verdict.load import verdict_of
from unlearn_lab.verdict.sentences import Verdict

Draw = Callable[[Sequence[Cell], Palette], Iterable[Plot]]
_SAMPLE_ROWS, _SAMPLE_SETS = 5, 12
_JOBS_FOR_A_WORKER = 5  # the figures of fewer jobs take less time than a process takes to start
_OF_LLCS = ("llc", "traces", "layers", "heat_map", "descent", "fingerprint")  # prefixes of the LLC figures' names


@dataclass
class Section:
    title: str
    drawings: list[tuple[Draw, Sequence[Cell]]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    note: str = ""
    geometry: bool = False  # whether it is about Local Learning Coefficients (LLCs), which the page explains first
    leads: bool = False  # whether it comes first among the sections with the same `geometry`


def write_report(folder: Path, out: Path | None = None, show_text: bool | None = None) -> Path:
    """Write the report of all jobs below `folder`, and return the page's path.

    The page shows the rows' text of those jobs that have `show_text` on, unless that is given here for all.
    """
    jobs, out = stored_jobs(job_folders(folder)), out or folder / "report"
    for job in jobs:
        job.record["settings"]["show_text"] = shows = (
            job.record["settings"]["show_text"] if show_text is None else show_text
        )
        if job.record.get("error") and not shows:
            job.record["error"] = QUOTED.sub("<text>", job.record["error"])
    cells = cells_of(jobs)
    # A job that stopped after its verdict is shown with that verdict, but gets no figures.
    verdicts = {job: verdict for job in jobs if (verdict := verdict_of(job)).decision}
    palette, answers = Palette(cells), answers_of(cells + cells_of(verdicts, ("unfinished", "failed")), verdicts)
    sections = [*_sections(cells), Section("Error rates", tables=list(error_rates(verdicts)))]
    sections.append(Section("Jobs", tables=list(_job_tables(jobs, cells, verdicts))))
    for title, alike in _comparisons(cells):
        drawings: list[tuple[Draw, Sequence[Cell]]] = [(partial(price, verdicts=verdicts), alike)]
        sections.append(Section(f"Leaderboard: {title}", drawings, [*leaderboard(alike, verdicts)], leads=True))
    with matplotlib.rc_context(STYLE), terminal.progress("report", len(sections)) as advance:

        def plots() -> Iterator[tuple[int, Plot]]:
            for number, section in enumerate(sections, start=1):
                yield from ((number, plot) for draw, some in section.drawings for plot in draw(some, palette))
                advance(1)

        drawn, shown = list(rendered(plots(), len(jobs) // _JOBS_FOR_A_WORKER)), list[dict[str, Any]]()
        for number, section in enumerate(sections, start=1):
            figures = [figure for figure in drawn if figure["section"] == number]
            saved = [_rendered_table(number, table) for table in section.tables]
            for geometry in (False, True):
                own = [figure for figure in figures if (section.geometry or _is_of_llcs(figure)) == geometry]
                if (kept := saved * (geometry == section.geometry)) or own:
                    shown.append(vars(section) | {"figures": own, "tables": kept, "geometry": geometry})
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        page = environment.get_template("page.html").render(
            name=folder.resolve().name,
            facts=_facts(jobs, cells),
            incomplete=[job for job in jobs if job.record["status"] not in ENDED],
            headline=headline(answers),
            answers=answers,
            sections=sorted(shown, key=lambda part: (part["title"] == "Jobs", part["geometry"], not part["leads"])),
            health=health_of(pd.concat([cell.rows for cell in cells])) if cells else [],
        )
    exhibits = [one for part in shown for one in part["figures"] + part["tables"]]
    files = {f"{one['file']}.{ending}": content for one in exhibits for ending, content in one["contents"].items()}
    with writing(f"the report to {out}", "Give another folder with --out."):
        publish(out, files | {"index.html": page.encode()})
    return out / "index.html"


def _rendered_table(section: int, table: Table) -> dict[str, Any]:
    texts = {"csv": spreadsheet.to_csv(table.frame()), "tex": table.latex(), "md": table.markdown()}
    shown = {"title": table.title, "caption": table.caption, "columns": table.columns, "rows": table.texts}
    contents = {ending: text.encode() for ending, text in texts.items()}
    return shown | {"file": f"tables/{section:02d}_{table.name}", "contents": contents}


def leaderboards(cells: Sequence[Cell], verdicts: Mapping[StoredJob, Verdict]) -> Iterator[tuple[str, list[Table]]]:
    return ((title, [*leaderboard(alike, verdicts)]) for title, alike in _comparisons(cells))


def exhibits_of(folder: Path) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """Return one job's main tables and figures, for its Weights & Biases run."""
    (cell,) = cells = cells_of(stored_jobs([folder]))
    verdict = verdict_of(cell.jobs[0])
    topics = {"Verdict": f"{verdict.word}. {verdict.because}"} | background_of(cell)
    frames = {"verdict": pd.DataFrame(topics.items(), columns=["topic", "finding"])}
    frames["evidence"] = pd.DataFrame(evidence_of(verdict)).fillna("")
    frames |= {
        t.name: t.frame() for t in tables.behaviour(cells) if t.name in ("outcome", "divergence", "memorization")
    }
    with matplotlib.rc_context(STYLE):
        draws: list[Draw] = [curves.loss, layers.profiles, layers.heat_map]
        plots = (plot for draw in draws for plot in draw(cells, Palette(cells)))
        return frames, {plot.name: Image.open(io.BytesIO(png_of(plot, 100))) for plot in plots}


def _sections(cells: Sequence[Cell]) -> Iterator[Section]:
    selected = [cell for cell in cells if cell.has("forget_rows")]
    charted: set[Cell] = set()
    for title, alike in _comparisons(selected, "forget", "influence", "llc"):
        yield Section(f"Forget sets: {title}", [(retraining.by_size, alike), (retraining.influence, alike)])
        charted |= set(alike) if len(grouped(alike, only("forget"))) > 4 else set()
    for title, alike in _comparisons(cells):
        draws: list[Draw] = [retraining.trade_off, curves.loss, recovery, curves.whole_llc, curves.traces]
        draws += [layers.trajectories, layers.heat_map, layers.descent, layers.fingerprint]
        # Without this condition, a large grid of forget sets would get a page of figures for each set.
        if alike[0].sampled or alike[0] not in charted:
            yield Section(f"Curves: {title}", [(draw, alike) for draw in draws])
    sampled = [cell for cell in cells if cell.has("llc")]
    for title, alike in _comparisons(sampled, "model", "pretrain", "finetune", "data.content"):
        if len(grouped(alike, only("model"))) > 1:
            yield Section(f"Scaling: {title}", [(curves.scaling, alike)], geometry=True)
    yield Section("Behaviour", tables=list(tables.behaviour(cells)))
    budgets = grouped(sampled, only("llc"))
    note = "LLCs from unequal sampling budgets do not compare, so each budget has tables and figures of its own."
    for title, alike in zip(titles(budgets, only("llc"), ()), budgets, strict=True):
        found = [*signatures.of_the_paper(alike), *predictors.detection(alike)]
        heading = f"Signatures: {title}" if title else "Signatures"
        yield Section(heading, tables=found, note=note * (len(budgets) > 1), geometry=True)
    yield Section("Detected edits", tables=list(predictors.detection([cell for cell in cells if cell not in sampled])))
    bound = all_but(*(key for key in OF_THE_METHOD if key != "relearn"))
    groups = grouped(cells, bound)
    for title, alike in zip(titles(groups, bound, ("model", "data")), groups, strict=True):
        yield Section(f"Recovery: {title}", tables=list(predictors.prediction(alike)))
    for title, alike in _comparisons([cell for cell in cells if cell.has("llc_anchored")]):
        by_layer = (curves.whole_llc, layers.trajectories, layers.heat_map, layers.fingerprint)
        draws = [layers.profiles, layers.scales, *(partial(draw, kind=layers.OURS) for draw in by_layer)]
        found = [*signatures.anchored(alike), *signatures.of_profiles(alike, ANCHORED)]
        yield Section(f"Anchored LLC: {title}", [(draw, alike) for draw in draws], found, geometry=True, leads=True)


def _is_of_llcs(figure: Mapping[str, Any]) -> bool:
    return Path(figure["file"]).name.partition("_")[2].startswith(_OF_LLCS)


def _comparisons(cells: Sequence[Cell], *free: str) -> Iterator[tuple[str, list[Cell]]]:
    """Group the cells that differ only in their methods and in the `free` settings, and give each group a title."""
    bound = all_but(*OF_THE_METHOD, *free)
    groups = grouped(cells, bound)
    return zip(titles(groups, bound, ("model", "data")), groups, strict=True)


def _job_tables(
    jobs: Sequence[StoredJob], cells: Sequence[Cell], verdicts: Mapping[StoredJob, Verdict]
) -> Iterator[Table]:
    rows = [{"job": job.name, "status": job.record["status"], "cause": job.record.get("error")} for job in jobs]
    rows = [
        row | ({"verdict": v.word, "because": v.because} if (v := verdicts.get(job)) else {})
        for job, row in zip(jobs, rows, strict=True)
    ]
    yield Table("jobs", "All jobs", "A failed or unfinished job has at most its verdict here.", rows)
    sets = [alike[0] for alike in grouped((c for c in cells if c.has("forget_rows")), only("model", "data", "forget"))]
    labels, samples = names(sets, ("forget",)), []
    for cell in sets[:_SAMPLE_SETS]:
        if (path := cell.jobs[0].folder / "forget_set.jsonl").exists():
            with path.open(encoding="utf-8") as file:
                for row in map(json.loads, itertools.islice(file, _SAMPLE_ROWS)):
                    samples.append({"set": labels[cell], "row": row["row"]})
                    if "text" in row and cell.jobs[0].record["settings"]["show_text"]:
                        text = row["text"][:300] + "..." * (len(row["text"]) > 300)
                        samples[-1] |= {"label": row.get("label"), "text": text}
    if samples:
        yield Table(
            "forget_rows",
            "Forget rows",
            "The first rows of some forget sets, by their numbers from 0. Each job's folder lists all of its own.",
            samples,
        )


def _facts(jobs: Sequence[StoredJob], cells: Sequence[Cell]) -> list[str]:
    statuses = pd.Series([job.record["status"] for job in jobs]).value_counts()
    facts = ["Jobs: " + ", ".join(f"{count} {status}" for status, count in statuses.items())]
    for settings in (cell.settings for cell in cells):
        origin = (
            f"published weights of {settings['model.name']}"
            if settings["model.pretrained"]
            else "pretrained on the spot"
        )
        origin = origin if settings["finetune.epochs"] else f"the original is {settings['model.name']}"
        facts.append(
            f"model={settings['model']}: {'audited checkpoints' if settings.get('audit.unlearned') else origin}"
        )
    return list(dict.fromkeys(facts))
