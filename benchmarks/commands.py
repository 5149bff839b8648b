"""The commands' overhead beside the first release's, in one run: dry runs, loading results, the report and a rerun.

    python benchmarks/commands.py [--demo OUTPUT_DIR] [--only dry load report rerun]

The jobs to load and to report on are copies of those of `make demo`, under other seeds and learning rates. Without
`--demo`, the release runs the demo first, which takes some minutes.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from harness import hardware
from released import both, release, timed

DEMO = ["-m", "unlearn_lab", "-m", "method=ga,rmu,npo", "llc.batch_size=4"]
RATES = "unlearn.lr=" + ",".join(f"{n}e-5" for n in range(1, 11))
DRY_RUNS = {
    "one model": ["method=ga,rmu,npo", "seed=range(10)", RATES],
    "three models": ["seed=range(10)", RATES, "model=1m,8m,28m"],
}
LOAD = "import sys, unlearn_lab; unlearn_lab.load_results(sys.argv[1])"


def copies(demo, folder, count):
    """`count` jobs: the demo's, at two seeds for each of several learning rates."""
    sources = sorted(path.parent for path in demo.glob("runs/*/*/job.json"))
    for number in range(count):
        source, (rate, seed) = sources[number % len(sources)], divmod(number // len(sources), 2)
        job = shutil.copytree(source, folder / f"{source.name}_{number}")
        record = json.loads((job / "job.json").read_text())
        record["settings"]["seed"] = seed
        record["settings"]["unlearn"]["lr"] *= 1 + rate
        (job / "job.json").write_text(json.dumps(record))
    return folder


def show(name, seconds):
    old, new = seconds
    print(f"{name}: {old:.1f} s at bb264b2, {new:.1f} s now, {old / new:.1f} times faster", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--demo", type=lambda text: Path(text).resolve(), help="the release's output of the demo")
    parser.add_argument("--only", nargs="+", default=["dry", "load", "report", "rerun"])
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as name, release() as old:
        folder = Path(name)
        if "dry" in options.only:
            show("Importing the libraries alone", both(old, folder, "-c", "import unlearn_lab.pipeline"))
            for case, grid in DRY_RUNS.items():
                show(f"Dry run of 300 jobs, {case}", both(old, folder, "-m", "unlearn_lab", "-m", *grid, "--dry-run"))
        demo = folder / "outputs"
        if options.demo:
            shutil.copytree(options.demo, demo)
        elif options.only != ["dry"]:
            timed(old, folder, *DEMO)
        if "load" in options.only:
            show("load_results, 2,000 jobs", both(old, folder, "-c", LOAD, copies(demo, folder / "many", 2000)))
        if "report" in options.only:
            show("report, 20 jobs", both(old, folder, "-m", "unlearn_lab", "report", copies(demo, folder / "few", 20)))
        if "rerun" in options.only:
            show("The finished demo again", both(old, folder, *DEMO))
