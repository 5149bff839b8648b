"""Golden numbers: what the tiny jobs of jobs.py compute. A refactor must not move them.

golden.csv holds each job's values. golden_versions.json holds the raised versions of each job's steps, and the metrics'
revisions, under which they were computed.
"""

import json
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from release import jobs
from torch.linalg import eigh

from unlearn_lab import run
from unlearn_lab.results.revisions import REVISIONS, outdated

HERE = Path(__file__).resolve().parent
PLACE = ["phase", "epoch", "split", "layer", "against", "repeat", "metric"]
OF_A_ROW = ["model", "repeat", "step", "split", "row", "unit", "half", "test"]
# Absolute room for another processor's rounding, by the start of a metric's name. Beside it, 1e-4 of the value is
# allowed. A rank or a first guess can flip in one row, and an LLC is a small difference of two losses times n_beta.
_ROOM = {
    ("mia_", "exact_mem", "extraction_", "log_gsi", "llc_log_ratio"): 0.03,
    ("sensitivity",): 1e-3,  # it divides differences of LLCs by their small range
    ("llc", "sigma"): 1e-4,
    ("js_", "gap"): 1e-7,
    ("",): 1e-5,
}


def unpack(folder, release="7cf0c09"):
    """Put the fixture that the release wrote in the folder."""
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def compute(name):
    """A job's values, and its steps whose versions have been raised. The working folder must hold the fixture."""
    with patch("torch.linalg.eigh", _steady_eigh if name == "anchored" else eigh):
        results = run([*jobs.GOLDEN[name], "output_dir=fresh", "sweep=golden"])
    folder = Path("fresh/runs/golden", results.job[0])
    record = json.loads((folder / "job.json").read_text())
    values = pd.concat([by_place(results), by_row(folder)]) if name in jobs.JUDGED else by_place(results)
    return values, record["provenance"]["corrections"]


def _steady_eigh(matrix):
    """Eigenvectors that are the same on every processor: no two eigenvalues are equal, and each sign is fixed.

    The anchored chains draw their noise along eigenvectors, so another choice of those would give other draws.
    """
    ramp = torch.linspace(1, 2, len(matrix), dtype=matrix.dtype)
    found = eigh(matrix + matrix.diag().mean() * ramp.diag())
    found.eigenvectors.mul_((ramp @ found.eigenvectors).sign())
    return found


def by_place(results):
    places = results[PLACE].astype(object).fillna("").astype(str).agg("/".join, axis=1)
    return pd.Series(results.value.to_numpy(), places.to_numpy())


def by_row(folder):
    """The verdict's per-row values. A place ends in `row_` and the test's name."""
    rows = pd.read_parquet(folder / "rows.parquet")
    rows = rows[rows.get("decoy", 0 * rows.row) <= 1].copy()  # one decoy stands for all
    rows["piece"] = rows.groupby(OF_A_ROW).cumcount()  # a long document is several rows
    places = rows[[*OF_A_ROW[:-1], "piece"]].astype(str).agg("/".join, axis=1) + "/row_" + rows.test
    return pd.Series(rows.value.to_numpy(float), places.to_numpy())


def recorded():
    """By job: its values, and its raised versions."""
    table, versions = pd.read_csv(HERE / "golden.csv"), json.loads((HERE / "golden_versions.json").read_text())
    return {
        name: (rows.set_index("place").value, versions.get(name, [])) for name, rows in table.groupby("job", sort=False)
    }


def record(found):
    table = pd.concat({name: values for name, (values, _) in found.items()}, names=["job", "place"])
    table.rename("value").to_csv(HERE / "golden.csv", float_format="%.7g")
    versions = {name: raised for name, (_, raised) in found.items() if raised} | {"revisions": REVISIONS}
    (HERE / "golden_versions.json").write_text(json.dumps(versions, indent=1) + "\n")


def revisions():
    return json.loads((HERE / "golden_versions.json").read_text()).get("revisions", {})


def unrevised(values, then):
    """The values whose metrics have not been corrected since they had the revisions `then`."""
    return values[[not outdated({"revisions": then}, [place.rpartition("/")[2]]) for place in values.index]]


def kept(values):
    """The values that no raised version has changed since the releases, which also missed some weight bands."""
    missed = values.index.str.contains("/weight_edit_") & (values == 0)
    return values[~(values.index.str.startswith("relearn_half/") | missed)]


def moved(before, now):
    """A line for each earlier value that is now another, or is gone. A new measurement moves nothing."""
    lines = []
    for place, value in before.items():
        room = next(room for starts, room in _ROOM.items() if place.rpartition("/")[2].startswith(starts))
        if place not in now or not np.isclose(now[place], value, rtol=1e-4, atol=room, equal_nan=True):
            lines.append(f"{place}: {value} -> {now.get(place, 'gone')}")
    return lines
