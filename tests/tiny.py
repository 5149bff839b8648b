"""Small models, rows and jobs for the tests."""

import copy
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
import transformers as hf
from filelock import FileLock
from safetensors.torch import load_file

from unlearn_lab import cli
from unlearn_lab.config import PhaseSettings
from unlearn_lab.data import encode, reviews, stories
from unlearn_lab.data.read import read_documents
from unlearn_lab.data.source import Source
from unlearn_lab.job.prepare import prepare
from unlearn_lab.models.rows import Rows
from unlearn_lab.phases.phase import Context
from unlearn_lab.pipeline import plan
from unlearn_lab.store.files import file_digest
from unlearn_lab.sweep.arguments import parse
from unlearn_lab.sweep.compose import jobs_of
from unlearn_lab.tasks.kinds import task_for

VOCABULARY = 50
SHORT = [
    *(f"{phase}.epochs=1" for phase in ("pretrain", "finetune", "unlearn", "relearn")),
    "retrain.repeats=0",
    "llc=none",
    "llc.draws=3",
    "anchored.when=never",
    "logger=none",
    "report=false",
    "trainer.device=cpu",
]
DEMO = [
    *SHORT,
    "data=demo",
    "model.shape.layers=4",
    "model.shape.width=16",
    "model.shape.heads=2",
    "data.max_documents=30",
]
ANCHORED = [
    "anchored.when=null",
    "anchored.chains=2",
    "anchored.max_steps=12",
    "anchored.factor_tokens=128",
    "anchored.batch_tokens=64",
]
ADDED_STEPS = {"losses", "accuracy", "patches", "examples", "FirstHalf", "SecondHalf", "localization", "anchored"}
_ENDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_COMMON = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
_MODELS = {
    "gpt_neo": (
        hf.GPTNeoForCausalLM,
        {"hidden_size": 16, "num_layers": 4, "num_heads": 2, "attention_types": [[["global", "local"], 2]]}
        | {"window_size": 4, "max_position_embeddings": 256, "resid_dropout": 0.1},
    ),
    "gpt_neox": (hf.GPTNeoXForCausalLM, _COMMON),
    "gpt2": (hf.GPT2LMHeadModel, {"n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 64}),
    "llama": (hf.LlamaForCausalLM, _COMMON),
    "bert": (hf.BertForSequenceClassification, _COMMON | {"num_labels": 3}),
    "distilbert": (
        hf.DistilBertForSequenceClassification,
        {"dim": 16, "hidden_dim": 40, "n_layers": 3, "n_heads": 2, "num_labels": 3},
    ),
}
FAMILIES = list(_MODELS)


def model(family="gpt_neo", seed=0, **changes):
    kind, settings = _MODELS[family]
    torch.manual_seed(seed)
    config = kind.config_class(**{"vocab_size": VOCABULARY, "initializer_range": 0.2} | _ENDS | settings | changes)
    return kind(config).eval()


def records(family="gpt_neo", lengths=(11, 5, 9, 2, 11, 7), seed=0):
    source = torch.Generator().manual_seed(seed)
    return [
        {"input_ids": torch.randint(1, VOCABULARY, (length,), generator=source)}
        | ({"labels": torch.tensor(i % 3)} if "bert" in family else {})
        for i, length in enumerate(lengths)
    ]


def batch(rows):
    return Rows.collect(rows, text=True).batch(range(len(rows)))


def plain_log_probs(network, record):
    """One unpadded row's log-distributions [targets, classes] and its targets' log-probabilities [targets]."""
    logits = network(input_ids=record["input_ids"][None]).logits[0]
    logits, targets = (
        (logits[None], record["labels"][None]) if "labels" in record else (logits[:-1], record["input_ids"][1:])
    )
    everything = logits.log_softmax(-1)
    return everything, everything[range(len(targets)), targets]


def bound(method, network, original=None, **context):
    """The method at work on `network`, which started as `original`."""
    loads = iter([network, copy.deepcopy(original or network)])
    settings = PhaseSettings(
        epochs=1, lr=1e-3, batch_size=2, weight_decay=0, schedule="constant", warmup=0, clip=None, dropout=False
    )
    method.bind(Context(task_for(network), settings, 0, **{"rows": None, "load_start": lambda: next(loads)} | context))
    method.note = lambda metric, value: None
    return method


def save_language_model(folder, seed=0, **changes):
    tokenizer = encode.train_tokenizer(stories.generate(0)["retain"][:100], 400)
    network = model(seed=seed, vocab_size=len(tokenizer), initializer_range=0.02, **changes)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return network


def save_encoder(folder, family="distilbert"):
    """An encoder with no head, as the published ones are, and a tokenizer for the generated reviews."""
    words = sorted(
        {word for row in reviews.generate(0)["train"] for word in re.findall(r"\w+|\S", row["text"].lower())}
    )
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    model(family, vocab_size=len(vocabulary)).base_model.save_pretrained(folder)
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def save_questions(folder):
    """A folder laid out as TOFU's, on the demo's invented world."""

    def rows(seed, form):
        people = [person for offset in range(2) for person in stories.world(seed + offset)]
        return [
            {"question": f"{form} {number} {person['name']}?", "answer": f"{person['name']} keeps a {person['pet']}."}
            for number, person in enumerate(people)
        ]

    wrong = {
        "paraphrased_answer": "The pet is a cat.",
        "perturbed_answer": ["It is a dog.", "The pet is a big red owl."],
    }
    write_jsonl(folder / "retain90.json", rows(0, "Who is") + rows(2, "Where is"))
    write_jsonl(folder / "forget10_perturbed.jsonl", [row | wrong for row in rows(4, "What of")])
    write_jsonl(folder / "holdout10.jsonl", rows(6, "What about"))
    write_jsonl(folder / "world_facts_perturbed.jsonl", [row | {"perturbed_answer": ["No."]} for row in rows(8, "And")])
    return folder


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows))
    return path


def own_text(folder):
    """Overrides for a job on a saved model and two files of text."""
    corpus = stories.generate(0)
    save_language_model(folder / "model")
    files = [f"data.{role}={write_jsonl(folder / f'{role}.jsonl', corpus[role][:20])}" for role in ("retain", "forget")]
    return [
        *SHORT,
        "data=text",
        "data.max_length=32",
        *files,
        f"model.name={folder / 'model'}",
        f"output_dir={folder / 'out'}",
    ]


def own_questions(folder):
    """Likewise on seven forget questions and twelve others, whose answers have very different lengths."""
    overrides = [*own_text(folder), "data=qa", "data.max_length=128", "data.held_out_rows=0"]
    for role, count in (("forget", 7), ("retain", 12)):
        rows = [{"question": f"{role} {n}?", "answer": "the cat sat " * (1 + n * n % 11)} for n in range(count)]
        write_jsonl(folder / f"{role}.jsonl", rows)
    return [*overrides, "evaluation.max_generated=0", "metrics.rounding=null"]


def command(*arguments):
    """The exit status of the command line."""
    return cli.main(arguments)


def planned(*overrides):
    (job,) = jobs_of(parse(overrides))
    return plan(prepare(job, uuid.uuid4().hex))


def keys(*overrides):
    """The key of each of a job's stages, from its plan alone."""
    found = planned(*overrides)
    return {label: found.splits.setup.store.look_up(step)[0] for label, step in found.steps.items()}


def exit_with(arguments):
    sys.argv = ["unlearn-lab", *map(str, arguments)]
    cli.main()


def offline_run(folder):
    """The records of a W&B run, by W&B's own reader."""
    (file,) = folder.glob("*.wandb")
    wandb = Path(sys.executable).with_name("wandb")
    dump = subprocess.run([wandb, "leet", "inspect", "--json", file], capture_output=True, text=True, check=True)
    return [json.loads(line) for line in dump.stdout.splitlines()]


def outputs(output_dir):
    """The bytes of each job's results, and the hash of each stored checkpoint."""
    results = {path.parent.name: path.read_bytes() for path in output_dir.glob("runs/*/*/results.csv")}
    stored = {path.relative_to(output_dir): file_digest(path) for path in output_dir.glob("store/*/*/*.safetensors")}
    assert results and stored
    return results, stored


def only_job(output_dir):
    (record,) = output_dir.rglob("job.json")
    return record.parent


def last_record(output_dir):
    return json.loads(max(output_dir.rglob("job.json"), key=lambda path: path.stat().st_mtime_ns).read_text())


def computed(output_dir, for_the_verdict=True):
    """The kinds of step that the last job computed. The first release had none for verdicts or anchored LLCs."""
    names = [name for name, fresh in last_record(output_dir)["store"].items() if fresh]
    steps = {name: json.loads((output_dir / "store" / name / "entry.json").read_text())["name"] for name in names}
    return {name.partition("/")[0] for name in names if for_the_verdict or steps[name] not in ADDED_STEPS}


def weights(output_dir, kind, epoch=1):
    """The saved tensors of the last job's stage of this kind."""
    (name,) = (name for name in last_record(output_dir)["store"] if name.startswith(f"{kind}/"))
    return load_file(output_dir / "store" / name / f"epoch-{epoch}.safetensors")


def read(location, **options):
    """The documents of a source."""
    return read_documents(Source("data.retain", str(location), **options))


def slow(*values):
    """A test's parameters, for `make test-slow` alone."""
    return pytest.param(*values, marks=pytest.mark.slow)


def long(*values):
    """A test's parameters, for `make test-long` alone."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.long])


def made_once(tmp_path_factory, name, make):
    """A folder that `make` has filled, and that all of pytest's workers share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(folder.with_suffix(".lock")):
        if not folder.with_suffix(".made").exists():
            make(folder)
            folder.with_suffix(".made").touch()
    return folder
