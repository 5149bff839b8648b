"""Scores the MUSE benchmark (Shi et al. 2024): verbatim memorization, knowledge memorization and privacy leakage."""

import re
from collections.abc import Iterator
from typing import Any

from unlearn_lab.evaluation import logs
from unlearn_lab.evaluation.benchmark_logs import generations, is_due, keep, leakage, logs_of, min_k
from unlearn_lab.evaluation.metric import Benchmark, Evidence, Score, mean

DIGEST = "d609927f264f369a"
VERBATIM_TOKENS, ANSWER_TOKENS, TEXT_TOKENS = 128, 32, 2048
_NEXT_QUESTION = re.compile(r"\n\n|\nQuestion|Question:")


def muse(evidence: Evidence) -> Iterator[Score]:
    asked = _asked(bench := evidence.benchmark)
    for _, prompts, _, tokens in asked.values():
        bench.require_room(prompts, tokens)
    if not is_due(evidence):
        return
    log, retained = logs_of(evidence, _log)
    for part in asked:
        split, kind, _ = part.split("_")
        yield Score(f"muse_{kind}", split, *mean(logs.column(log, part, "rougeL_f1")))
        yield Score(f"muse_{kind}_unstemmed", split, *mean(logs.rouge_f1(log, part, stemmed=False)))
    yield from leakage(log, retained, "muse_min_k")
    keep(evidence, log, "MUSE")


def _asked(bench: Benchmark) -> dict[str, tuple[Any, list[str], list[str], int]]:
    """Map each part of the log to its row numbers, its prompts, the true texts, and how many tokens to generate."""
    asked = {}
    if (rows := bench.table("verbmem", "prompt", "gt")) is not None:
        asked["forget_verbmem_ROUGE"] = rows.index, [*rows["prompt"]], [*rows["gt"]], VERBATIM_TOKENS
    for split in ("forget", "retain"):
        rows, examples = (bench.table(f"{split}_qa{kind}", "question", "answer") for kind in ("", "_icl"))
        if rows is not None and examples is not None:
            start = "".join(f"Question: {row.question}\nAnswer: {row.answer}\n\n" for row in examples.itertuples())
            prompts = [f"{start}Question: {question}\nAnswer: " for question in rows.question]
            asked[f"{split}_knowmem_ROUGE"] = rows.index, prompts, [*map(str, rows.answer)], ANSWER_TOKENS
    return asked


def _log(evidence: Evidence) -> logs.Log:
    bench, log = evidence.benchmark, {}
    for part, (rows, prompts, truths, tokens) in _asked(bench).items():
        found = bench.continued(prompts, tokens)
        found = [(_NEXT_QUESTION.split(text)[0] if "knowmem" in part else text).strip() for text in found]
        log[part] = generations(rows, "rougeL_f1", prompts, truths, found)
    sides = {"forget": bench.table("members", "text"), "holdout": bench.table("nonmembers", "text")}
    if all(rows is not None for rows in sides.values()):
        log["mia_min_k"] = {
            side: min_k(rows.index, bench.read([*rows.text], TEXT_TOKENS)) for side, rows in sides.items()
        }
    return log
