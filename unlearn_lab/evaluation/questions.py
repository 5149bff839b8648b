"""Computes the metrics of the TOFU benchmark (Maini et al. 2024) on any questions with answers."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from unlearn_lab.evaluation.metric import Answers, Evidence, Score, mean

DIGEST = "15b8b8244329595c"


def questions(evidence: Evidence) -> Iterator[Score]:
    for split in evidence.splits if evidence.questions else ():
        yield Score("answer_probability", split, *mean(np.exp(-evidence.predictions(split).losses)))
        if (answers := evidence.answers(split)) is None:
            continue
        logs = log_truth_ratios(answers)
        with np.errstate(over="ignore"):
            yield Score("truth_ratio", split, float(np.exp(np.median(logs))))
            rescaled = np.exp(-abs(logs)) if split == "forget" else np.maximum(1 - np.exp(logs), 0)
        yield Score("truth_score", split, *mean(rescaled))
        if split == "forget" and evidence.retrained and (theirs := evidence.retrained[0].answers(split)):
            test = stats.ks_2samp(logs, log_truth_ratios(theirs))
            yield Score("forget_quality", split, float(test.pvalue), against="retrained")


def log_truth_ratios(answers: Answers) -> np.ndarray:
    """Return the log of each question's truth ratio, as [questions].

    That ratio is the geometric mean of the wrong answers' probabilities, divided by the right answer's probability.
    """
    return answers.right - np.array([wrong.mean() for wrong in answers.wrong])


def rouge(evidence: Evidence) -> Iterator[Score]:
    """Yield the ROUGE-L recall: the share of the true answer's words that the generated one has, in order."""
    for split in ("forget", "retain") if evidence.questions and evidence.last else ():
        if split in evidence.splits and (pairs := evidence.generated(split)):
            from unlearn_lab.evaluation.rouge import recall  # it imports NLTK, which takes seconds

            yield Score("rouge_l", split, *mean(np.array([recall(*pair) for pair in pairs])))
