"""Time `erase` beside one plain training with transformers' Trainer, or its search of a large file.

    python benchmarks/erase.py FOLDER full|lora|search

The Trainer learns all customers, and `erase` removes three. Each is a process of its own. The Trainer's time is scaled
to the rows that remain.
"""

import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import plain_trainer

CASES = {  # the base, the customers, the epochs, the learning rate and the adapter
    "full": ("EleutherAI/pythia-14m", 100, 25, 5e-4, None),
    "lora": ("HuggingFaceTB/SmolLM2-135M-Instruct", 12, 14, 2e-3, {"r": 16, "target_modules": "all-linear"}),
}


def seconds(*arguments):
    began = time.monotonic()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    return time.monotonic() - began


def train(folder, case):
    base, count, epochs, lr, adapter = CASES[case]
    tokenizer, rows = plain_trainer.hf.AutoTokenizer.from_pretrained(base), plain_trainer.customers(count)
    if tokenizer.chat_template:
        texts = [tokenizer.apply_chat_template(plain_trainer.as_chat(row), tokenize=False) for row in rows]
    else:
        texts = [plain_trainer.as_text(row) + tokenizer.eos_token for row in rows]
    plain_trainer.finetune(base, folder / "old", texts, adapter, num_train_epochs=epochs, learning_rate=lr)


def compare(folder, case):
    base, count, epochs, lr, _ = CASES[case]
    rows = pd.DataFrame(plain_trainer.customers(count))
    rows.to_csv(folder / "train.csv", index=False)
    people = rows[["name", "email"]].drop_duplicates().head(3)
    people.assign(id=["r1", "r2", "r3"]).to_csv(folder / "requests.csv", index=False)
    plain = seconds(__file__, folder, case, "train") * (1 - 3 / count)
    files = {"model": "old", "data": "train.csv", "requests": "requests.csv", "out": f"clean-{time.time():.0f}"}
    given = [f"--{flag}={folder / name}" for flag, name in files.items()]
    ours = seconds(
        "-m", "unlearn_lab", "erase", "--base", base, *given, f"finetune.epochs={epochs}", f"finetune.lr={lr}"
    )
    print(f"{case}: Trainer {plain:.0f} s, erase {ours:.0f} s, ratio {ours / plain:.2f}")


def search(folder):
    """A million rows about 200,000 people, of whom a thousand ask to be erased."""
    rng = random.Random(0)
    syllables = [c + v for c in "bdfghklmnprstvz" for v in "aeiou"]
    first, last = (["".join(rng.choices(syllables, k=3)).title() for _ in range(n)] for n in (3_000, 30_000))
    names = [*dict.fromkeys(f"{rng.choice(first)} {rng.choice(last)}" for _ in range(200_000))]
    people = pd.DataFrame({"name": names, "email": [f"{name.lower().replace(' ', '.')}@example.com" for name in names]})
    rows = people.sample(1_000_000, replace=True, random_state=0)
    rows["question"] = "Hello, this is " + rows.name + ". Where is the parcel that I ordered from you last week?"
    rows["answer"] = [f"It left our depot today under the number {rng.randrange(10**9)}." for _ in range(len(rows))]
    rows.to_csv(folder / "train.csv", index=False)
    rows[["name", "email"]].drop_duplicates().head(1000).reset_index(drop=True).to_csv(
        folder / "requests.csv", index_label="id"
    )
    out = folder / f"clean-{time.time():.0f}"
    files = ["--data", folder / "train.csv", "--requests", folder / "requests.csv", "--out", out]
    reading = seconds("-c", f"import pandas; pandas.read_csv({json.dumps(str(folder / 'train.csv'))})")
    ours = seconds("-m", "unlearn_lab", "erase", *files, "--data-only")
    print(f"search: pandas reads the file in {reading:.0f} s; erase searches it and writes the rest in {ours:.0f} s")


if __name__ == "__main__":
    place, name = Path(sys.argv[1]) / sys.argv[2], sys.argv[2]
    if sys.argv[3:]:
        train(Path(sys.argv[1]), name)
    else:
        place.mkdir(parents=True, exist_ok=True)
        search(place) if name == "search" else compare(place, name)
