"""From documents to rows of tokens."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from unlearn_lab.errors import UserError
from unlearn_lab.models.rows import IGNORE, Rows

_END = "<|endoftext|>"


def train_tokenizer(texts: Sequence[str], vocabulary: int) -> Any:
    """Byte-level BPE, which can spell words that it has never seen."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options: dict[str, Any] = {"special_tokens": [_END], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=vocabulary, **options))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)


def packed(texts: Sequence[str], tokenizer: Any, max_length: int, min_length: int) -> Rows:
    """The documents in one stream, each ended by EOS, cut into chunks. A last chunk under `min_length` is dropped."""
    stream = array("i")  # it grows in place and becomes the rows, so that a large corpus is held once
    for ids in _ended(texts, tokenizer):
        stream.frombytes(ids.tobytes())
    width = min(max_length, len(stream))
    whole, rest = divmod(len(stream), width)
    lengths = np.array([width] * whole * (width >= min_length) + [rest] * (rest >= min_length), dtype=int)
    stream.extend([tokenizer.eos_token_id] * (width - rest))
    return _rows(np.frombuffer(stream, np.int32)[: len(lengths) * width].reshape(-1, width), lengths)


def answered(questions: Sequence[str], answers: Sequence[str], tokenizer: Any, max_length: int) -> tuple[Rows, int]:
    """Rows whose targets are the answer and its EOS, and how many were cut to `max_length`."""
    prompts = [ids[:-1] for ids in _ended([f"Question: {question}\nAnswer:" for question in questions], tokenizer)]
    if long := [question for question, ids in zip(questions, prompts, strict=True) if len(ids) >= max_length]:
        raise UserError(f"The question {long[0][:60]!r} leaves no room for its answer in data.max_length. Raise that.")
    whole = list(map(np.concatenate, zip(prompts, _ended([f" {a}" for a in answers], tokenizer), strict=True)))
    columns = _padded([ids[:max_length] for ids in whole], tokenizer.eos_token_id).columns
    asking = torch.arange(columns["input_ids"].shape[1]) < torch.tensor([len(ids) for ids in prompts])[:, None]
    labels = columns["input_ids"].masked_fill(asking | ~columns["attention_mask"], IGNORE)
    return Rows(columns | {"labels": labels}, text=True), sum(len(ids) > max_length for ids in whole)


def separate(texts: Sequence[str], labels: Sequence[int] | None, tokenizer: Any, max_length: int) -> tuple[Rows, int]:
    """A row for each document, and how many were cut to `max_length`. Without labels, each ends with EOS."""
    if labels is None:
        sequences = list(_ended(texts, tokenizer))
        cut = sum(len(sequence) > max_length for sequence in sequences)
        return _padded([sequence[:max_length] for sequence in sequences], tokenizer.eos_token_id), cut
    cut = sum(
        len(ids) > max_length for ids in tokenizer(list(texts), truncation=True, max_length=max_length + 1)["input_ids"]
    )
    rows = _padded(tokenizer(list(texts), truncation=True, max_length=max_length)["input_ids"], tokenizer.pad_token_id)
    return Rows(rows.columns | {"labels": torch.tensor(labels)}, text=True), cut


def _ended(texts: Sequence[str], tokenizer: Any) -> Iterator[np.ndarray]:
    for start in range(0, len(texts), 1000):
        for ids in tokenizer(list(texts[start : start + 1000]), add_special_tokens=False, verbose=False)["input_ids"]:
            yield np.array([*ids, tokenizer.eos_token_id], dtype=np.int32)


def _padded(sequences: Sequence[np.ndarray], filler: int) -> Rows:
    lengths = np.array([len(sequence) for sequence in sequences], dtype=int)
    ids = np.full((len(sequences), lengths.max(initial=0)), filler, dtype=np.int32)
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = sequence
    return _rows(ids, lengths)


def _rows(ids: np.ndarray, lengths: np.ndarray) -> Rows:
    mask = np.arange(ids.shape[1]) < lengths[:, None]
    return Rows({"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}, text=True)
