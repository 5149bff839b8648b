"""Writes the report: its page, and its figures and tables as files beside that."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from omegaconf import OmegaConf
from PIL import Image

from unlearn_lab import terminal
from unlearn_lab.errors import QUOTED, writing
from unlearn_lab.report import curves, layers, tables
from unlearn_lab.report.answers import GROUPS, Answer, answer_of, answers_of, headline
from unlearn_lab.report.cells import Cell, cells_of
from unlearn_lab.report.drawing import STYLE, Palette, Plot
from unlearn_lab.report.evidence import evidence_table, subjects_table
from unlearn_lab.report.figure_files import png_of, rendered
from unlearn_lab.report.health import health_of
from unlearn_lab.report.labels import file_names
from unlearn_lab.report.latex import latex
from unlearn_lab.report.names import readable
from unlearn_lab.report.rerun import command_of
from unlearn_lab.report.sections import Draw, Section, sections_of
from unlearn_lab.report.table_formats import Table
from unlearn_lab.results import spreadsheet
from unlearn_lab.results.load import StoredJob, job_folders, stored_jobs
from unlearn_lab.results.record import ENDED
from unlearn_lab.store.written import publish
from unlearn_lab.verdict.load import verdict_of

_JOBS_FOR_A_WORKER = 10  # the figures of fewer jobs take less time than a process takes to start


def write_report(folder: Path, out: Path | None = None, show_text: bool | None = None) -> Path:
    """Write the report of all jobs below `folder`, and return the page's path.

    The page shows the rows' text of those jobs that have `show_text` on, unless that is given here for all.
    """
    jobs = stored_jobs(job_folders(folder))
    commands = [(job.name, command_of(job), OmegaConf.to_yaml(job.record["settings"])) for job in jobs]
    for job in jobs:
        job.record["settings"]["show_text"] = shows = (
            job.record["settings"]["show_text"] if show_text is None else show_text
        )
        if job.record.get("error") and not shows:
            job.record["error"] = QUOTED.sub("<text>", job.record["error"])
    cells = cells_of(jobs)
    # A job that stopped after its verdict is shown with that verdict, but gets no figures.
    verdicts = {job: verdict for job in jobs if (verdict := verdict_of(job)).decision}
    return write_page(
        folder,
        out,
        answers_of(cells + cells_of(verdicts, ("unfinished", "failed")), verdicts),
        [*sections_of(jobs, cells, verdicts)],
        len(jobs) // _JOBS_FOR_A_WORKER,
        facts=_facts(jobs, cells),
        incomplete=[job for job in jobs if job.record["status"] not in ENDED],
        health=health_of(pd.concat([cell.rows for cell in cells])) if cells else [],
        commands=commands,
    )


def write_page(
    folder: Path, out: Path | None, answers: Sequence[Answer], sections: Sequence[Section], workers: int, **more: Any
) -> Path:
    """Write the page for the results in `folder`. `more` has the further values that page.html reads."""
    out, files = out or folder / "report", dict[str, bytes]()

    def saved(number: int, table: Table) -> dict[str, Any]:
        texts = {"csv": spreadsheet.to_csv(table.frame()), "tex": latex(table), "md": table.markdown()}
        file = f"tables/{number:02d}_{table.name}"
        files.update({f"{file}.{ending}": text.encode() for ending, text in texts.items()})
        return {"table": table, "file": file}

    answers, methods = sorted(answers, key=lambda answer: GROUPS[answer.worst.word] < GROUPS["hidden"]), []
    for answer, name in zip(answers, file_names(answer.label for answer in answers), strict=True):
        made = {
            key: make(answer.label, name, answer.verdicts)
            for key, make in (("tests", evidence_table), ("subjects", subjects_table))
        }
        methods.append({"answer": answer} | {key: saved(0, table) for key, table in made.items() if table.rows})
    shown: list[Any] = [
        vars(section) | {"figures": [], "tables": [saved(number, table) for table in section.tables]}
        for number, section in enumerate(sections, start=1)
    ]
    with matplotlib.rc_context(STYLE):
        for figure in rendered(_plots(sections), workers):
            files |= {f"{figure['file']}.{ending}": content for ending, content in figure["contents"].items()}
            values = figure["table"] and saved(figure["section"], figure["table"])
            shown[figure["section"] - 1]["figures"].append(figure | {"values_of": values})
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["readable"] = readable
    page = environment.get_template("page.html").render(
        name=folder.resolve().name,
        headline=headline(answers, bool(more.get("of_logs"))),
        methods=methods,
        sections=[section for section in shown if section["figures"] or section["tables"]],
        **more,
    )
    with writing(f"the report to {out}", "Give another folder with --out."):
        publish(out, files | {"index.html": page.encode()})
    return out / "index.html"


def _plots(sections: Sequence[Section]) -> Iterator[tuple[int, Plot]]:
    palette = Palette(cell for section in sections for cell in section.cells)
    with terminal.progress("report", len(sections)) as advance:
        for number, section in enumerate(sections, start=1):
            yield from ((number, plot) for draw in section.draws for plot in draw(section.cells, palette))
            advance(1)


def exhibits_of(folder: Path) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """Return one job's main tables and figures, for its Weights & Biases run."""
    (cell,) = cells = cells_of(stored_jobs([folder]))
    answer = answer_of(cell.method, cell, {job: verdict_of(job) for job in cell.jobs})
    topics = {"Verdict": f"{answer.worst.word}. {answer.worst.because}", **answer.background}
    frames = {"verdict": pd.DataFrame(topics.items(), columns=["topic", "finding"]).assign(job=cell.jobs[0].name)}
    evidence = evidence_table(cell.method, "", answer.verdicts)
    frames["evidence"] = pd.DataFrame(evidence.texts, columns=evidence.columns).assign(job=cell.jobs[0].name)
    frames |= {
        t.name: t.frame() for t in tables.behaviour(cells) if t.name in ("outcome", "divergence", "memorization")
    }
    draws: dict[str, Draw] = {"loss": curves.loss, "anchored_profiles": layers.profiles, "heat_map": layers.by_epoch}
    draws["anchored_heat_map"] = partial(layers.by_epoch, kind=layers.OURS)
    with matplotlib.rc_context(STYLE):
        plots = ((name, plot) for name, draw in draws.items() for plot in draw(cells, Palette(cells)))
        return frames, {name: Image.open(io.BytesIO(png_of(plot, 100))) for name, plot in plots}


def _facts(jobs: Sequence[StoredJob], cells: Sequence[Cell]) -> list[str]:
    statuses = pd.Series([job.record["status"] for job in jobs]).value_counts()
    facts = ["Jobs: " + ", ".join(f"{count} {status}" for status, count in statuses.items())]
    for settings in (cell.settings for cell in cells):
        origin = (
            f"published weights of {settings['model.name']}"
            if settings["model.pretrained"]
            else "trained here from random weights"
        )
        origin = origin if settings["finetune.epochs"] else f"the model before unlearning is {settings['model.name']}"
        origin = "trained elsewhere" if settings.get("audit.unlearned") else origin
        facts.append(f"The model {settings['model']}: {origin}")
    return list(dict.fromkeys(facts))
