"""Tells whether a job's rows are generated or public, in which case showing their text gives nobody away."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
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
    sources = {*filter(None, map(data.get, ("source", *get_args(Role))))}
    if data.get("forget_split") and sources == {data["source"]} and _is_tofu(data):
        return True
    return all(one in ON_THE_HUB or any(map(Path(str(one)).resolve().is_relative_to, copies)) for one in sources)


def _is_tofu(data: Mapping[str, Any]) -> bool:
    """Tell whether each row that a job could show is one of TOFU's, whose hashes tofu_rows.txt lists."""
    known = set(Path(__file__).with_name("tofu_rows.txt").read_text(encoding="utf-8").split())
    subsets = [data["subsets"]["forget"], *(place.partition("/")[0] for place in (data.get("tables") or {}).values())]
    files = [file for subset in subsets for file in Path(str(data["source"])).expanduser().glob(f"{subset}*")]
    with suppress(OSError, ValueError, KeyError, TypeError):  # rows in any other form count as the user's own
        for file in files:
            with file.open("rb") as lines:
                texts = (f"{row['question']}\n{row['answer']}" for row in map(json.loads, lines))
                if not all(hashlib.sha256(text.encode()).hexdigest()[:8] in known for text in texts):
                    return False
        return any(file.name.startswith(subsets[0]) for file in files)
    return False
