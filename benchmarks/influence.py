"""The influence solvers on a frozen DistilBERT's head: their time, and how well they predict real retraining.

    python benchmarks/influence.py DATA_FOLDER/sst2

The head is trained again from its start on each of many subsets that lack a fifth of the rows. A solver's score is
Spearman's correlation, over the subsets, of the loss on 400 test rows with the summed influence of the rows left out.
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from harness import hardware
from scipy import stats

from unlearn_lab.influence.scores import influence
from unlearn_lab.influence.settings import Solver
from unlearn_lab.models.base import Base
from unlearn_lab.models.rows import Rows
from unlearn_lab.tasks import frozen_encoder
from unlearn_lab.tasks.classifier import Classifier

NAME, DAMPING = "distilbert/distilbert-base-uncased", 3e-3


def head_and_rows(folder, count):
    tables = [pd.read_json(folder / f"{name}.jsonl", lines=True) for name in ("train", "test")]
    torch.manual_seed(0)
    whole = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=tables[0].label.nunique())
    (encoder, head), tokenizer = (
        frozen_encoder.split(Base(whole.eval(), frozenset())),
        transformers.AutoTokenizer.from_pretrained(NAME),
    )

    def rows(table):
        tokens = Rows.collect([{"input_ids": ids} for ids in tokenizer(table.text.tolist()).input_ids], text=True)
        features = tokens.map(lambda batch: frozen_encoder.features(encoder.template, batch))
        return Rows({"inputs_embeds": features, "labels": torch.tensor(table.label.to_numpy())})

    return head.template, rows(tables[0].sample(count or len(tables[0]), random_state=0)), rows(tables[1].head(400))


def trained(start, rows, kept):
    """The same batches each time, with the rows that are left out given no weight. The weight decay is the damping."""
    head, updates = copy.deepcopy(start), 300
    optimizer = torch.optim.Adam(head.parameters(), 2e-3, weight_decay=DAMPING, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, updates)
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(rows)) for _ in range(updates * 125 // len(rows) + 1)])
    for index in order[: updates * 125].reshape(updates, -1):
        (Classifier().row_loss(head, rows.batch(index)) * kept[index]).mean().backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return head


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.jsonl and test.jsonl, whose columns are text and label")
    parser.add_argument("--rows", type=int, help="how many training rows to use; by default all")
    parser.add_argument("--subsets", type=int, default=50)
    options = parser.parse_args()
    start, train, target = head_and_rows(options.folder, options.rows)
    head = trained(start, train, torch.ones(len(train)))
    kept = torch.rand(options.subsets, len(train), generator=torch.Generator().manual_seed(0)) > 0.2
    losses = [Classifier().mean_loss(trained(start, train, some), target.columns).item() for some in kept]
    print(
        f"{hardware()}\n\n| Solver | Tolerance | Residual | Seconds | Spearman with retraining |\n" + "| --- " * 5 + "|"
    )
    cases = [(name, tolerance) for tolerance in (1e-2, 1e-4) for name in ("cg", "pcg")]
    for name, tolerance in [*cases, ("ekfac", None), ("identity", None)]:
        began = time.perf_counter()
        found = influence(head, train, target, Solver(name, DAMPING, tolerance or 1e-2, iterations=1000))
        seconds, rho = time.perf_counter() - began, stats.spearmanr(~kept.numpy() @ found.scores, losses).statistic
        print(f"| `{name}` | {tolerance or ''} | {found.residual:.2g} | {seconds:.1f} | {rho:.3f} |", flush=True)
