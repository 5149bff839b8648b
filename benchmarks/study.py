"""Print the tables of docs/replication.md from a finished sweep of the study, as Markdown.

    python -m unlearn_lab sweep geometry_study
    python benchmarks/study.py outputs/runs/geometry_study

The folder's name says which sweep it is. Each figure is a mean over the seeds, with a 95% t interval.
"""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from unlearn_lab import signatures
from unlearn_lab.results.load import job_folders, stored_jobs
from unlearn_lab.results.record import ENDED
from unlearn_lab.results.table import PHASES, at_phase_end
from unlearn_lab.verdict.load import verdict_of

SPLITS = ("forget", "retain")
SHARED = ("finetune", "retrain")  # the stages that are no part of a method's time


class Job:
    """One job's results, with its verdict."""

    def __init__(self, stored):
        self.stored, self.settings, self.verdict = stored, stored.record["settings"], verdict_of(stored)
        self.method, self.rows = stored.record["choices"]["method"], stored.rows
        self.rows = self.rows[(self.rows.metric != "llc_anchored") | (self.rows.layer != "all")]  # blocks are averaged
        self.ends = self.rows[at_phase_end(self.rows)]

    def end(self, metric, phase, split=None, **cells):
        """A metric at the end of a phase, averaged over the blocks or the retrained models if it has several rows."""
        cells |= {"metric": metric, "phase": phase} | ({"split": split} if split else {})
        return self.ends.value[self.ends[list(cells)].eq(cells).all(axis=1)].mean(skipna=False)

    def ratio(self, metric, split, phase, other):
        return self.end(metric, phase, split) / self.end(metric, other, split)

    def auc(self, test, of="auc"):
        """The AUC of one of the verdict's tests: its highest, if the test is run at several learning rates."""
        return max((getattr(f, of) for f in self.verdict.decision.case.findings if f.test == test), default=np.nan)


def plain(values):
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    digits = max(1 - int(np.floor(np.log10(max(half, abs(np.mean(values)) / 1000) or 1))), 0) if half >= 0 else 0
    return f"{np.mean(values):.{digits}f} ± {half:.{digits}f}"


def factor(values):
    """The geometric mean of ratios, with the ends of its interval."""
    logs = np.log(values)
    half = stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)
    return "{:.3g} ({:.3g} to {:.3g})".format(*np.exp(logs.mean() + np.array([0, -half, half])))


def counted(values):
    return ", ".join(f"{count} `{word}`" for word, count in Counter(values).most_common())


def listed(values):
    return ", ".join("none" if value == 0 else "?" if np.isnan(value) else f"{value:.0f}" for value in values)


def summarise(jobs, summary, value):
    """Jobs of one seed share an original and are not independent, so their numbers are averaged first."""
    values = pd.Series([value(job) for job in jobs], [job.settings["seed"] for job in jobs])
    return summary(values if summary is counted else values.groupby(level=0).mean(skipna=False).to_numpy())


def show(title, jobs, label, columns, across=False):
    """Print a row for each label. `columns` maps a name to its summary over seeds, and to one job's value."""
    groups = {}
    for job in sorted(jobs, key=lambda job: (label(job), job.settings["seed"])):
        groups.setdefault(label(job), []).append(job)
    table = pd.DataFrame(
        {
            name: {" ".join(map(str, key)): summarise(own, *column) for key, own in groups.items()}
            for name, column in columns.items()
        }
    )
    table = table.T if across else table
    lines = [["", *table.columns], ["---"] * (table.shape[1] + 1), *([name, *row] for name, row in table.iterrows())]
    print(f"\n## {title}\n", *("| " + " | ".join(line) + " |" for line in lines), sep="\n")


def sensitivity(job, split):
    """The paper's sensitivity, with the mean over the blocks in place of the whole model's LLC."""
    rows = job.rows[(job.rows.split == split) & job.rows.phase.isin(PHASES)]
    curves = rows.pivot_table("value", ["phase", "epoch"], "metric")[["llc_anchored", "loss"]].dropna()
    curves = curves.reindex(PHASES, level="phase")
    return signatures.sensitivity(curves.llc_anchored, curves.loss) if "relearn" in curves.index else np.nan


def unevenness(job, split):
    """The standard deviation, over the blocks, of the logarithm of the factor by which unlearning changed the LLC."""
    rows = job.ends[(job.ends.metric == "llc_anchored") & (job.ends.split == split)]
    profiles = rows.pivot_table("value", "layer", "phase").reindex(columns=PHASES)
    return np.log(profiles.unlearn / profiles.finetune).std(ddof=0)


def geometry(jobs):
    columns = {"verdict": (counted, lambda job: job.verdict.word)}
    for s in SPLITS:
        for p in ("finetune", "unlearn", "relearn"):
            columns[f"{s} loss, {p}"] = plain, lambda job, s=s, p=p: job.end("loss", p, s)
        fall = f"{s} loss, base less finetune"
        columns[fall] = plain, lambda job, s=s: job.end("loss", "base", s) - job.end("loss", "finetune", s)
        for p, other in (("finetune", "base"), ("unlearn", "finetune"), ("relearn", "finetune")):
            columns[f"{s} LLC, {p} over {other}"] = factor, lambda j, a=(s, p, other): j.ratio("llc_anchored", *a)
        for name, metric in (("entropy", "anchored_entropy"), ("sigma", "sigma_anchored")):
            title = f"{s} {name}, unlearn over finetune"
            columns[title] = factor, lambda job, a=(metric, s): job.ratio(*a, "unlearn", "finetune")
        columns[f"{s} unevenness"] = plain, lambda job, s=s: unevenness(job, s)
        columns[f"{s} sensitivity"] = plain, lambda job, s=s: sensitivity(job, s)
        columns[f"{s} sensitivity, paper's estimator"] = plain, lambda job, s=s: job.end("sensitivity", "relearn", s)
        columns[f"{s} rho"] = plain, lambda job, s=s: job.end("rho_anchored", "relearn", s)
        for metric in ("llc_change", "llc_descent_change"):
            columns[f"{s} {metric}, paper's estimator"] = plain, lambda job, m=metric, s=s: job.end(m, "unlearn", s)
    columns["log GSI"] = plain, lambda job: job.end("log_gsi_anchored", "unlearn")
    for metric in ("largest_jump_anchored", "llc_edit_target_anchored", "weight_edit_target"):
        for p in ("unlearn", "relearn"):
            columns[f"{metric}, {p}"] = listed, lambda job, m=metric, p=p: job.end(m, p)
    show("Geometry", jobs, lambda job: (job.method, job.settings["unlearn"]["lr"]), columns, across=True)


def retraining(jobs):
    def label(job):
        choices, forget = job.stored.record["choices"], job.settings["forget"]
        return choices["data"], choices["forget"] + " lowest" * (forget["tail"] == "lowest"), forget["fraction"]

    def less_retrained(job, split):
        return 100 * (job.end("accuracy", "unlearn", split) - job.end("accuracy", "retrain", split))

    def turned(job, phase, against):
        return 1 - job.end("weight_cosine", phase, against=against, layer="head")

    def kurtosis(job):
        return pd.read_csv(file).score.kurt() if (file := job.stored.folder / "scores.csv").exists() else np.nan

    kga = [job for job in jobs if job.method == "kga"]
    accuracies = {
        "largest class": (plain, lambda job: 100 * job.rows.value[job.rows.metric == "majority_share"].item()),
        "original": (plain, lambda job: 100 * job.end("accuracy", "finetune", "forget")),
        "retrained": (plain, lambda job: 100 * job.end("accuracy", "retrain", "forget")),
        "KGA less retrained, forget": (plain, lambda job: less_retrained(job, "forget")),
        "KGA less retrained, test": (plain, lambda job: less_retrained(job, "test")),
        "kurtosis of the scores": (plain, kurtosis),
    }
    show("Accuracy, in percent", kga, label, accuracies)
    moves = {
        "1 - cosine, KGA": (plain, lambda job: turned(job, "unlearn", "original")),
        "1 - cosine, retrained": (plain, lambda job: turned(job, "finetune", "retrained")),
        "divergence, KGA": (plain, lambda job: job.end("js_divergence", "unlearn", "test", against="original")),
        "divergence, retrained": (plain, lambda job: job.end("gap_do_nothing", "unlearn", "test")),
    }
    show("Distance from the original", kga, label, moves)
    traces = {
        "verdict": (counted, lambda job: job.verdict.word),
        "original's AUC": (plain, lambda job: job.auc("outputs", "control_auc")),
        "AUC of the outputs": (plain, lambda job: job.auc("outputs")),
        "AUC after relearning": (plain, lambda job: job.auc("relearn")),
        "brought back": (plain, lambda job: job.auc("relearn") - job.auc("outputs")),
        "forget LLC over retrained": (factor, lambda job: job.ratio("llc_anchored", "forget", "unlearn", "retrain")),
    }
    show("Traces", jobs, lambda job: (job.method, *label(job)), traces)


def methods(jobs):
    def seconds(job):
        return sum(taken for stage, taken in job.stored.record["seconds"].items() if not stage.startswith(SHARED))

    # The seeds do the same amount of work, so the fastest is the one that other programs disturbed least.
    fastest = min(seconds(job) for job in jobs if job.method == "retrain")

    def gsi(job):
        return job.end("log_gsi_anchored", "unlearn")

    columns = {
        "verdict": (counted, lambda job: job.verdict.word),
        "retain loss": (plain, lambda job: job.end("loss", "unlearn", "retain")),
        "held-out loss": (plain, lambda job: job.end("loss", "unlearn", "test")),
        "time": (lambda times: f"{min(times) / fastest:.1f}", seconds),
        "log GSI": (plain, gsi),
        "forget LLC, over the original's": (factor, lambda j: j.ratio("llc_anchored", "forget", "unlearn", "finetune")),
    }

    def label(job):
        return job.settings["unlearn"]["epochs"], job.method, job.settings["method"].get("part", "")

    show("Methods", jobs, label, columns)
    table = pd.DataFrame(
        {
            "gsi": gsi(job),
            "group": "honest" if job.method == "retrain" else job.verdict.word,
            "seed": job.settings["seed"],
        }
        for job in jobs
        if job.method != "none"  # its log GSI is 0 by definition
    ).dropna()
    print("\n## Log GSI by verdict\n", table.groupby("group").gsi.describe().round(2), sep="\n")
    print("\nThe chance that an honest retraining has the higher log GSI, in each seed:")
    for (group, seed), others in table[table.group != "honest"].groupby(["group", "seed"]):
        honest = table.gsi[(table.group == "honest") & (table.seed == seed)]
        wins = stats.mannwhitneyu(honest, others.gsi).statistic
        print(f"{group}, seed {seed}: {wins / len(honest) / len(others):.2f} of {len(honest) * len(others)} pairs")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = [Job(stored) for stored in stored_jobs(job_folders(folder)) if stored.record["status"] in ENDED]
    healths = pd.concat(job.rows[job.rows.metric == "llc_anchored"] for job in found)
    healths = healths.drop_duplicates(["seed", "phase", "epoch", "split", "layer", "value"])  # jobs share checkpoints
    print(f"{len(found)} of {len(job_folders(folder))} jobs have ended. Anchored LLCs: {counted(healths.health)}.")
    {"geometry": geometry, "retraining": retraining, "methods": methods}[folder.name.partition("_")[0]](found)
