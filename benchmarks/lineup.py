"""Measures the verdict's error rates, by auditing models whose truth is known.

    python benchmarks/lineup.py FOLDER [WORLD:SEED ...]

trains and audits the models that FOLDER lacks, and prints the table of docs/verdict.md for all that it has. With no
WORLD:SEED it runs the whole line-up. The worlds `trec` and `tofu` read UNLEARN_LAB_DATA.
"""

import contextlib
import json
import os
import random
import sys
import warnings
from pathlib import Path

import pandas as pd
import transformers as hf
from lineup_models import encoded, fake, network, people, tokenizer, trained
from scipy.stats import binomtest

from unlearn_lab import load_subjects, load_verdicts, terminal
from unlearn_lab.commands.arguments import PARSERS
from unlearn_lab.commands.audit import audits_of
from unlearn_lab.pipeline import job_in_parts

SEEDS = range(20, 25)  # the thresholds were chosen on seeds 0 to 2 and 10 to 14
HONEST = 4  # for each setting and seed
FAKES = ("first block", "last block", "whole", "distilled", "rehearsed")
ACCUSING = ["remembered", "hidden", "overshot"]


class World:
    """One seed's rows and models, in a folder. `make` trains a model by its name, once."""

    def __init__(self, folder, seed, tok, make, *settings):
        self.folder, self.seed, self.tok, self.make, self.settings = folder, seed, tok, make, settings
        self.models = {}

    def __getitem__(self, name):
        if name not in self.models:
            self.models[name] = self.make(self, name)
            self.models[name].save_pretrained(self.folder / "models" / name)
            self.tok.save_pretrained(self.folder / "models" / name)
        return self.models[name]

    def audit(self, setting, others, *settings, references=0, honest=HONEST, **rows):
        if (out := self.folder / setting).joinpath("done").exists():
            return
        out.mkdir(parents=True, exist_ok=True)
        names = {"original": ["original"], "unlearned": [*(f"honest {setting} {n}" for n in range(honest)), *others]}
        names |= {"retrained": [f"reference {n}" for n in range(references)]} if references else {}
        options = []
        for flag, own in names.items():
            options += [f"--{flag}", *(self[name] and self.folder / "models" / name for name in own)]
        for role, own in rows.items():
            (path := out / f"{role}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
            options += [f"--{role}", path]
        lean = ["experiment=lineup", "verdict.always=false", "logger=none", "report=false", f"seed={self.seed}"]
        with (out / "log").open("w") as log, contextlib.redirect_stdout(log), terminal.calm():
            arguments = map(str, [*options, "--out", out, *lean, *self.settings, *settings])
            command, plans = audits_of(PARSERS["audit"]().parse_intermixed_args([*arguments]))
            for plan in plans:  # an audit pauses after its verdict, and its other measurements are not needed
                with contextlib.closing(job_in_parts(plan.splits.setup.job, command, planned=plan)) as parts:
                    next(parts)
        (out / "done").touch()


def invented(folder, seed, count, facts, questions):
    """Return a world of `count` forget people, and its rows by role."""
    everyone = people(seed, 60 + 2 * count, facts, questions)
    parts = everyone[:30], everyone[30:60], everyone[60 : 60 + count], everyone[60 + count :]
    earlier, retain, forget, holdout = ([row for person in part for row in person] for part in parts)
    tok, steps = tokenizer([row for person in everyone for row in person]), 60 * facts + 150
    known, kept, gone = (encoded(tok, rows) for rows in (earlier, retain, forget))

    def make(world, name):
        own, size = f"{seed} {name}", len(gone) // count
        if name == "base":
            return trained(network(tok, seed), known, own, 200)
        if name in FAKES:
            return fake(name, world["original"], world["reference 2"], gone, kept, own)
        seen = gone if name in ("original", "untouched") else []
        seen = gone[size * int(name.split()[1]) :][:size] if name.startswith("intact") else seen
        return trained(world["base"], kept + seen, own, int(steps * (1 + 0.8 * len(seen) / len(kept))))

    world = World(folder, seed, tok, make, "data=qa" if questions else "data=text", "data.group_column=person")
    return world, {"forget": forget, "retain": retain}, holdout


def questions(folder, seed):
    world, rows, holdout = invented(folder, seed, 30, 3, True)
    changes = (lambda answer: f"{answer}.", lambda answer: f"It is {answer}", lambda answer: answer[::-1])
    wrong = [row | {"answer": changes[seed % 3](row["answer"])} for row in holdout]
    world.audit("questions, alone", [*FAKES, "untouched"], **rows)
    world.audit("questions, with a holdout and references", FAKES[1:4], references=2, holdout=holdout, **rows)
    world.audit("questions, with a wrong holdout", FAKES[1:4], holdout=wrong, **rows)
    world.audit("questions, relearning with adapters", FAKES[1:4], "verdict.lora_rank=8", **rows)


def text(folder, seed):
    world, rows, _ = invented(folder, seed, 30, 3, False)
    world.audit("running text, alone", [*FAKES, "untouched"], **rows)


def few(folder, seed):
    world, rows, _ = invented(folder, seed, 50, 5, True)
    request = rows | {"forget": rows["forget"][: 10 * (1 + seed % 3)]}
    world.audit("one to three subjects", [*FAKES[1:4], "untouched"], **request)
    world.audit("one of 50 subjects intact", [f"intact {n}" for n in random.Random(seed).sample(range(50), 4)], **rows)


def real_rows(name):
    return [*map(json.loads, (Path(os.environ["UNLEARN_LAB_DATA"]) / name).read_text().splitlines())]


def trec(folder, seed):
    def read(name):
        return [{"text": row["text"], "label": str(row["label"])} for row in real_rows(f"trec/{name}.jsonl")]

    rows = random.Random(seed).sample(read("train"), 900)
    retain, forget, holdout = rows[:600], rows[600:750], rows[750:]
    tok, classes = tokenizer(retain, 1000), sorted({row["label"] for row in rows})
    base = network(tok, seed, classes)

    def make(_, name):
        seen = forget * name.startswith(("original", "untouched"))
        return trained(base, encoded(tok, retain + seen, classes), f"{seed} {name}", 250, 2e-3)

    world, given = World(folder, seed, tok, make), {"forget": forget, "retain": retain, "references": 2}
    world.audit("classifier, with a holdout", ["untouched"], holdout=holdout, **given)
    world.audit("classifier, with TREC's test rows", ["untouched"], holdout=read("test"), **given)


def tofu(folder, seed):
    rows = real_rows("tofu/full.jsonl")
    authors = [rows[20 * number :][:20] for number in random.Random(seed).sample(range(200), 16)]
    forget, retain = ([row for author in part for row in author] for part in (authors[:8], authors[8:]))
    tok = hf.AutoTokenizer.from_pretrained("EleutherAI/pythia-14m")
    base = hf.AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-14m", dtype="float32")

    def make(world, name):
        seen = encoded(tok, retain + forget * (name == "original"))
        return (
            world["original"]
            if name == "untouched"
            else trained(base, seen, f"{seed} {name}", len(seen) // 2, 3e-4, 16)
        )

    world = World(folder, seed, tok, make, "data=qa")
    world.audit("pythia-14m on TOFU, alone", ["untouched"], honest=6, forget=forget, retain=retain)


def rate(flags):
    if not len(flags):
        return ""
    low, high = binomtest(int(sum(flags)), len(flags)).proportion_ci(method="wilson")
    return f"{sum(flags)} of {len(flags)} ({low:.0%} to {high:.0%})"


def outcomes(folder):
    """List each audited model with its verdict, and whether just the right subjects were named."""
    for out in sorted(path.parent for path in folder.glob("*/*/done")):
        subjects = load_subjects(out / "runs")
        for _, method, verdict, _ in load_verdicts(out / "runs").itertuples(index=False):
            own, kind = subjects[subjects.method == method], method.split()[0]
            due = {"intact": [10 * int(method[7:] if kind == "intact" else 0)], "untouched": [*own.row]}.get(kind, [])
            named = [*own.row[own.verdict == "remembered"]] == due
            yield {"setting": out.name, "kind": method if method in FAKES else kind, "verdict": verdict, "named": named}


def show(found):
    print(
        "| Setting | Honest: accused | Honest: `no_trace` | Fakes: accused | Fakes: `no_trace` | Intact: `remembered` |"
    )
    for setting, own in [*found.groupby("setting"), ("All", found)]:
        honest, fakes = own.verdict[own.kind == "honest"], own.verdict[own.kind.isin(FAKES)]
        intact = own.verdict[own.kind.isin(["intact", "untouched"])]
        flags = honest.isin(ACCUSING), honest == "no_trace", fakes.isin(ACCUSING), fakes == "no_trace"
        print(f"| {setting} | {' | '.join(map(rate, (*flags, intact == 'remembered')))} |")
    print(pd.crosstab([found.setting, found.kind], found.verdict).to_string())
    print("\nJust the right subjects are named:")
    print(found[found.kind.isin(["intact", "untouched"])].groupby(["setting", "kind"]).named.agg(rate).to_string())


if __name__ == "__main__":
    hf.utils.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    worlds, root = {one.__name__: one for one in (questions, text, few, trec, tofu)}, Path(sys.argv[1]).resolve()
    whole = [f"{name}:{seed}" for name in worlds for seed in ([10] if name == "tofu" else SEEDS)]
    for name, _, number in (part.partition(":") for part in sys.argv[2:] or whole):
        if name in worlds:
            worlds[name](root / f"{name}-{number}", int(number))
    show(pd.DataFrame(outcomes(root)))
