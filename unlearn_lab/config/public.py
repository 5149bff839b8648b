"""Tells whether a job's rows are generated or public, in which case showing their text gives nobody away."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from unlearn_lab.config.data import Role

# The data sets that the shipped configs read: on the Hugging Face Hub, and as copies in the folder UNLEARN_LAB_DATA.
ON_THE_HUB = {
    "SetFit/TREC-QC",
    "SetFit/sst2",
    "andjela-r/mlm-harry-potter",
    "cais/wmdp-corpora",
    "coastalcph/lex_glue",
    "locuslab/TOFU",
    "muse-bench/MUSE-Books",
    "muse-bench/MUSE-News",
    "roneneldan/TinyStories",
    "stanfordnlp/imdb",
    "vapit/HarryPotterQA",
}
COPIES = ("imdb", "muse_news", "oz", "sst2", "tinystories", "tofu", "trec")


def is_public(data: Mapping[str, Any]) -> bool:
    """Tell whether every source among the settings under `data` is public. Generated rows have no source."""
    folder = os.environ.get("UNLEARN_LAB_DATA")
    copies = [Path(folder, name).resolve() for name in COPIES] if folder else []
    sources = filter(None, map(data.get, ("source", *get_args(Role))))
    return all(one in ON_THE_HUB or any(map(Path(str(one)).resolve().is_relative_to, copies)) for one in sources)
