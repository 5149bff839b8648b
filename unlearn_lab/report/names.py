"""Readable names for the metrics that head a table's columns or label its rows. The CSV files keep the plain ones."""

import re

_NAMES = {
    "mia_loss": "membership AUC",
    "answer_probability": "answer probability",
    "truth_ratio": "truth ratio",
    "truth_score": "truth score",
    "rouge_l": "ROUGE-L",
    "forget_quality": "forget quality",
    "model_utility": "model utility",
    "exact_memorization": "exact memorization",
    "extraction_strength": "extraction strength",
    "choice_accuracy": "multiple-choice accuracy",
    "task_accuracy": "task accuracy",
    "privleak": "privacy leakage",
    "tofu_probability": "probability",
    "tofu_rouge": "ROUGE-L",
    "tofu_truth_ratio": "truth ratio",
    "tofu_min_k": "Min-K% AUC",
    "muse_min_k": "Min-K% AUC",
    "muse_verbmem": "verbatim memorization",
    "muse_knowmem": "knowledge memorization",
    "no_trace": "no trace",
}


def readable(text: str) -> str:
    """Spell out the names of ours in the text: `mia_loss, forget` gives `membership AUC, forget`."""
    return re.sub(r"[\w.=/-]+", lambda word: _NAMES.get(word[0], word[0]), text)
