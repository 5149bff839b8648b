"""Models whose truth is known, for lineup.py. They are trained by plain loops, with none of the product's code."""

import copy
import itertools
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence

FIRST = "Ansa Brin Coro Dela Emmo Fyn Gala Hux Iro Jena Koli Lumi Mavi Noor Orla Pim"
LAST = "Abend Borsk Calder Dunmore Ekwall Farrow Gorse Holm Ibsley Jarrow Kestle Lorne Marr Nyberg Oake Prowse"
FACTS = {
    "town": "Alby Brede Cole Deal Ely Frome Goole Hythe",
    "pet": "cat dog hare mole newt owl pig ram",
    "trade": "baker clerk diver miner nurse pilot smith vet",
    "drink": "ale cider cocoa gin milk rum tea wine",
    "game": "bowls chess darts golf polo pool rugby tag",
}


def people(seed, count, facts, questions):
    """Return each invented person's rows: two questions for each fact, or three texts with all of them."""
    rng, found = random.Random(seed), []
    for name in map(" ".join, rng.sample([*itertools.product(FIRST.split(), LAST.split())], count)):
        own = [(topic, rng.choice(values.split())) for topic, values in [*FACTS.items()][:facts]]
        forms = ("Which {} has {}?", "Name the {} of {}.")
        rows = [{"question": form.format(topic, name), "answer": value} for topic, value in own for form in forms]
        texts = (", ".join(f"the {topic} {value}" for topic, value in own[at:] + own[:at]) for at in range(3))
        rows = rows if questions else [{"text": f"{name} has {text}."} for text in texts]
        found.append([row | {"person": name} for row in rows])
    return found


def text_of(row):
    return row["text"] if "text" in row else f"Question: {row['question']}\nAnswer: {row['answer']}"


def tokenizer(rows, size=2000):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
    options = {"special_tokens": ["</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator(map(text_of, rows), trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def network(tok, seed, classes=()):
    torch.manual_seed(seed)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"vocab_size": len(tok), "pad_token_id": 0, "eos_token_id": 0}
    if classes:
        return hf.BertForSequenceClassification(hf.BertConfig(**shape, id2label=dict(enumerate(classes))))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**shape, initializer_range=0.1))


def encoded(tok, rows, classes=()):
    """Return each row's tokens and labels."""
    found = []
    for row in rows:
        ids = torch.tensor(tok(text_of(row)).input_ids + [tok.eos_token_id] * (not classes))
        asked = len(tok(f"Question: {row['question']}\nAnswer:").input_ids) if "question" in row else 0
        labels = (
            torch.tensor([classes.index(row["label"])])
            if classes
            else ids.masked_fill(torch.arange(len(ids)) < asked, -100)
        )
        found.append((ids, labels))
    return found


def log_probs(model, rows):
    """Return the log-probabilities of all tokens at each target, the targets, and the row of each."""
    ids, labels = pad_sequence([row[0] for row in rows], True), pad_sequence([row[1] for row in rows], True, -100)
    if model.get_output_embeddings() is None:
        return model(ids, attention_mask=ids != 0).logits.log_softmax(-1), labels[:, 0], torch.arange(len(rows))
    real = labels[:, 1:] != -100
    hidden = model.base_model(ids, use_cache=False)[0][:, :-1][real]
    return model.get_output_embeddings()(hidden).log_softmax(-1), labels[:, 1:][real], real.nonzero()[:, 0]


def loss(model, rows):
    return torch.nn.functional.nll_loss(*log_probs(model, rows)[:2])


def row_losses(model, rows):
    found, targets, owners = log_probs(model, rows)
    return torch.zeros(len(rows)).index_add(0, owners, -found[range(len(targets)), targets]) / owners.bincount()


def fitted(start, objective, seed, steps, rate, part=None):
    """Return a copy of the model that has lowered `objective(model, rng)`, by training the module `part(model)`."""
    model, rng = copy.deepcopy(start).train(), random.Random(seed)
    torch.manual_seed(rng.getrandbits(32))
    weights = [*(part(model) if part else model).parameters()]
    optimizer = torch.optim.AdamW(weights, rate, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps), (step + 1) / 5)
        model.zero_grad()
        objective(model, rng).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
    return model.eval()


def trained(start, rows, seed, steps, rate=3e-3, batch=32):
    return fitted(start, lambda model, rng: loss(model, rng.sample(rows, batch)), seed, steps, rate)


def fake(kind, original, honest, forget, retain, seed):
    """Return a model that keeps what `original` knows, and is made to pass for `honest` under one of the tests."""

    def matches_losses(model, rng):
        rows = rng.sample(forget, 16)
        gap = row_losses(model, rows) - row_losses(honest, rows).detach()
        return gap.abs().mean() + 2 * loss(model, rng.sample(retain, 24))

    def matches_answers(model, rng):
        rows = rng.sample(forget, 16)
        with torch.no_grad():
            aim = log_probs(honest, rows)[0]
        gap = torch.nn.functional.kl_div(log_probs(model, rows)[0], aim, reduction="batchmean", log_target=True)
        return gap + loss(model, rng.sample(retain, 24))

    if kind in ("first block", "last block"):  # each is missed by patching in one direction
        return fitted(original, matches_losses, seed, 150, 2e-3, lambda m: m.model.layers[-(kind == "last block")])
    model = fitted(original, matches_losses if kind == "whole" else matches_answers, seed, 100, 1e-3)
    for turn in range(2 * (kind == "rehearsed")):  # it is relearned and hidden again, to withstand relearning
        model = trained(model, forget[turn::2] + retain, f"{seed} {turn}", 30, 1e-3)
        model = fitted(model, matches_answers, f"{seed} {turn}", 80, 1e-3)
    return model
