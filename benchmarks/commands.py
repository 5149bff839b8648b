"""The commands' overhead beside the first release's, in one run: dry runs, loading results, the report and a rerun.

    python benchmarks/commands.py [--demo OUTPUT_DIR] [--only dry load report rerun]

The jobs to load and to report on are copies of those of the release's demo, under other seeds and learning rates.
Without `--demo`, the release runs it first, which takes some minutes.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from harness import hardware
from released import TODAY, both, release, timed

DEMO = ["-m", "unlearn_lab", "-m", "method=ga,rmu,npo", "llc.batch_size=4"]
RATES = "unlearn.lr=" + ",".join(f"{n}e-5" for n in range(1, 11))
DRY_RUNS = {
    "one model": ["method=ga,rmu,npo", "seed=range(10)", RATES],
    "three models": ["seed=range(10)", RATES, "model=1m,8m,28m"],
}
LOAD = """import pathlib, sys, time
from unlearn_lab import load_results
start = time.perf_counter()
load_results(sys.argv[1])
pathlib.Path("seconds").write_text(str(time.perf_counter() - start))
"""


def copies(demo, folder, count, seeds=2):
    """`count` jobs: the demo's, at some seeds for each of several learning rates."""
    sources = sorted(path.parent for path in demo.glob("runs/*/*/job.json"))
    for number in range(count):
        source, (rate, seed) = sources[number % len(sources)], divmod(number // len(sources), seeds)
        job = shutil.copytree(source, folder / f"{source.name}_{number}")
        record = json.loads((job / "job.json").read_text())
        record["settings"]["seed"] = seed
        record["settings"]["unlearn"]["lr"] *= 1 + rate
        (job / "job.json").write_text(json.dumps(record))
    return folder


def seconds_of_call(code, folder, jobs):
    timed(code, folder, "-c", LOAD, jobs)
    return float((folder / "seconds").read_text())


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
            show("Dry run of 1 job, which is mostly imports", both(old, folder, "-m", "unlearn_lab", "--dry-run"))
            for case, grid in DRY_RUNS.items():
                show(f"Dry run of 300 jobs, {case}", both(old, folder, "-m", "unlearn_lab", "-m", *grid, "--dry-run"))
        demo = folder / "outputs"
        if options.demo:
            shutil.copytree(options.demo, demo)
        elif options.only != ["dry"]:
            timed(old, folder, *DEMO)
        if "load" in options.only:
            many = copies(demo, folder / "many", 2000)
            show("load_results, 2,000 jobs", [seconds_of_call(code, folder, many) for code in (old, TODAY)])
        if "report" in options.only:
            for seeds in (2, 7):
                few = copies(demo, folder / f"seeds{seeds}", 20, seeds)
                show(f"report, 20 jobs, {seeds} seeds a setting", both(old, folder, "-m", "unlearn_lab", "report", few))
        if "rerun" in options.only:
            show("The finished demo again", both(old, folder, *DEMO))
