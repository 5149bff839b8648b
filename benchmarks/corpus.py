"""The time and peak memory to read, split, tokenise and pack a corpus of 50,000 documents, and one of 500,000."""

import json
import random
import tempfile
from pathlib import Path

from harness import hardware, isolated, now

from unlearn_lab.data import stories
from unlearn_lab.job.prepare import prepare
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of


def write(path, count):
    """Documents of about 800 characters, as in TinyStories. One in ten has curly quotes."""
    rng, parts = random.Random(count), stories.generate(0)["retain"]
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            text = f"“{number}” " if number % 10 == 0 else f"{number} "
            file.write(json.dumps({"text": text + " ".join(rng.sample(parts, 6))}, ensure_ascii=False) + "\n")
    return path


def prepared(folder, retain):
    files = [f"data.retain={retain}", f"data.forget={write(folder / 'forget.jsonl', 100)}"]
    (job,) = jobs_of(parse(["model=pythia-14m", "data=text", *files]))
    start = now()
    rows = prepare(job, "benchmark").inputs.tokens["retain"]
    assert rows.digest
    return now() - start


if __name__ == "__main__":
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        found = [isolated(prepared, folder, write(folder / "retain.jsonl", count)) for count in (50_000, 500_000)]
    (short, short_gb), (long, long_gb) = found
    print(f"50,000 documents: {short:.1f} s, peak {short_gb:.2f} GB")
    print(
        f"500,000 documents: {long:.1f} s ({long / short:.1f} times), peak {long_gb:.2f} GB ({long_gb - short_gb:+.2f})"
    )
