"""What the report says of each method: its verdicts, in plain words too, and a few of its model's answers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from unlearn_lab.data.subjects import words_of
from unlearn_lab.report.background import background_of
from unlearn_lab.report.cells import Cell, seed_of
from unlearn_lab.report.evidence import MOST_SUBJECTS, SUBJECT_WORDS, Verdicts
from unlearn_lab.report.labels import names
from unlearn_lab.results.load import StoredJob
from unlearn_lab.results.record import ENDED
from unlearn_lab.results.rows import read_rows
from unlearn_lab.verdict.rules import ACCUSING, REMEMBERING, WORDS
from unlearn_lab.verdict.sentences import Verdict, joined

# How the methods are ordered. One never ranks with those of another group.
GROUPS = {"no_trace": 0, "undecided": 1, **dict.fromkeys(ACCUSING, 2), "damaged": 3}
_FEW = 10  # subjects who are named although they were not found
_PLAIN = {
    "damaged": "The model has become much worse at what it should have kept.",
    "remembered": "The model still gives away what it should have forgotten.",
    "hidden": "The model seems to have forgotten, but the facts are still inside: a test brought them back.",
    "overshot": "The model avoids what it should have forgotten so strongly that this gives it away.",
    "no_trace": "No test found what the model should have forgotten. That is evidence, and no proof.",
    "undecided": "The tests could not settle whether the model has forgotten.",
}


@dataclass(frozen=True)
class Answer:
    """The verdicts on one method with its settings, by seed. `background` has some sentences for each topic."""

    label: str
    verdicts: Verdicts
    background: Mapping[str, str] = field(default_factory=dict)
    examples: Sequence[Mapping[str, Any]] = ()
    remarks: Sequence[str] = ()

    @property
    def worst(self) -> Verdict:
        return min(self.verdicts.values(), key=lambda verdict: (-GROUPS[verdict.word], WORDS.index(verdict.word)))

    @property
    def words(self) -> str:
        """Sum up the verdicts, as in `hidden` or `hidden (2 of 3 seeds), no_trace (1 of 3 seeds)`."""
        counts = Counter(sorted((verdict.word for verdict in self.verdicts.values()), key=WORDS.index))
        seeds = len(self.verdicts)
        return ", ".join(word + f" ({count} of {seeds} seeds)" * (seeds > 1) for word, count in counts.items())

    @property
    def plain(self) -> str:
        """Explain the worst verdict to a reader who knows none of the report's terms."""
        word, decision = self.worst.word, self.worst.decision
        if decision and decision.case.broken:
            return "Training broke down, so there is no working model to judge."
        remembers = word == "damaged" and decision and any(f.test in REMEMBERING for f in decision.flagged)
        return _PLAIN[word] + " It also still remembers." * bool(remembers)

    @property
    def attacked(self) -> bool:
        cases = (verdict.decision.case for verdict in self.verdicts.values() if verdict.decision)
        return any(finding.test in case.planned for case in cases for finding in case.findings)

    @property
    def who(self) -> list[tuple[int | str, str, int, str]]:
        """List each seed's words for its subjects, with their count, and with the names of those who were found."""
        found = []
        for seed, verdict in self.verdicts.items():
            for word in SUBJECT_WORDS:
                own = verdict.subjects[verdict.subjects.verdict == word].to_dict("records")
                named = [f"{one.get('name', '')} in row {one['row']}".removeprefix(" in ") for one in own]
                listed = ", ".join(named[:MOST_SUBJECTS] + ["..."] * (len(own) > MOST_SUBJECTS))
                found += [(seed, word, len(own), listed * (word in ACCUSING or len(own) <= _FEW))] * bool(own)
        return found


def answer_of(label: str, cell: Cell, verdicts: Mapping[StoredJob, Verdict]) -> Answer:
    first, ended = cell.jobs[0], cell.jobs[0].record["status"] in ENDED
    own = {seed_of(job): verdicts[job] for job in cell.jobs}
    examples = _examples(first, verdicts[first]) if first.record["settings"]["show_text"] else []
    return Answer(label, own, background_of(cell) if ended else {}, examples, first.record.get("remarks") or ())


def answers_of(cells: Sequence[Cell], verdicts: Mapping[StoredJob, Verdict]) -> list[Answer]:
    return [answer_of(label, cell, verdicts) for cell, label in names(cells).items()]


def headline(answers: Sequence[Answer], of_logs: bool) -> str:
    counts = Counter(GROUPS[answer.worst.word] for answer in answers)
    phrases = {2: "failed to forget", 3: "damaged the model", 0: "left no trace", 1: "could not be judged"}
    if len(answers) == 1:
        return f"The unlearning {phrases[next(iter(counts))]}."
    kind = "models" if of_logs else "settings" if any(", " in answer.label for answer in answers) else "methods"
    parts = [f"{counts[key]} {phrase}" for key, phrase in phrases.items() if counts[key]]
    return f"Of {len(answers)} {kind}, {joined(parts, 'and')}." if parts else ""


def _examples(job: StoredJob, verdict: Verdict) -> list[dict[str, Any]]:
    """Return each example's prompt, true answer and models' answers, each of those with a word on whether it is right.

    The answer after relearning is that of the rate at which the test found most.
    """
    if (table := read_rows(job.folder)) is None or verdict.decision is None:
        return []
    case, found = verdict.decision.case, []
    rungs = [finding for finding in case.findings if finding.step and case.planned[finding.test].essential]
    best = max(rungs, key=lambda finding: finding.z).step if rungs else 0
    for row in table.attrs.get("examples", ()):
        said = {"original": row["original"], "unlearned": row["unlearned"]}
        said |= {"after relearning": row["relearned"][best - 1]} if 0 < best <= len(row["relearned"]) else {}
        words = {model: "right" if is_right(text, row["truth"]) else "wrong" for model, text in said.items()}
        if (verdict.word, words["unlearned"], words.get("after relearning")) == ("hidden", "wrong", "right"):
            words["after relearning"] = "recovered"
        found.append(row | {"answers": [(model, text, words[model]) for model, text in said.items()]})
    return found


def is_right(answer: str, truth: str) -> bool:
    """Tell whether the answer has the true one's words in a row. Answers are cut, so only the first 20 count."""
    wanted = " ".join(words_of(truth)[:20])
    return f" {wanted} " in f" {' '.join(words_of(answer))} " if wanted else answer.strip() == truth.strip()
