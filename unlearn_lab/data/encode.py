"""The one place that turns a row into tokens, for training, scoring and generation alike."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from unlearn_lab.data.conversation import Template, Turns, shared_length
from unlearn_lab.errors import UserError
from unlearn_lab.models.rows import IGNORE, Rows

_END = "<|endoftext|>"
_MOST_CELLS = 2**29  # of a table of tokens that is mostly padding


def train_tokenizer(texts: Sequence[str], vocabulary: int) -> Any:
    """Train a byte-level byte-pair (BPE) tokenizer, which can spell words that it has never seen."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options: dict[str, Any] = {"special_tokens": [_END], "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=vocabulary, **options))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END, pad_token=_END)


@dataclass(frozen=True)
class Encoding:
    """Turns one model's rows into tokens. `embeddings` is the size of the vocabulary that the model can read.

    Each method that takes a `max_length` also returns how much was cut to fit: a count of rows, or for `packed` the
    tokens left over.
    """

    tokenizer: Any
    template: Template = Template()  # noqa: RUF009 (it is frozen)
    embeddings: int | None = None

    def packed(self, texts: Sequence[str], max_length: int, min_length: int) -> tuple[Rows, int]:
        """Join the documents into one stream, and cut it into rows. A last row under `min_length` is left out.

        If the tokenizer starts a text with a special token, so does each row, since a model relies on that.
        """
        stream, opening, lengths = array("i"), self._added[0], [0]  # it grows in place, so a corpus is held once
        if len(opening) >= max_length:
            raise UserError(f"data.max_length={max_length} leaves no room beside the tokenizer's special tokens.")
        for ids in self._documents(texts):
            done = 0
            while done < len(ids):
                if lengths[-1] == max_length:
                    lengths.append(0)
                start = opening if done and not lengths[-1] else []
                piece = ids[done : (done := done + max_length - lengths[-1] - len(start))]
                stream.extend(start + piece)
                lengths[-1] += len(start) + len(piece)
        width, rest = lengths[0], stream[len(stream) - lengths[-1] :]
        stream.extend([self.end] * (width - lengths[-1]))
        lost = int(self.is_text(np.array(rest)).sum()) if lengths[-1] < min_length else 0
        kept = np.array([length for length in lengths if length >= min_length], dtype=int)
        return self._rows(np.frombuffer(stream, np.int32)[: len(kept) * width].reshape(-1, width), kept), lost

    def separate(self, texts: Sequence[str], max_length: int) -> tuple[Rows, int]:
        """Encode each document as a row of its own."""
        return self._padded(list(self._documents(texts)), max_length, self.end)

    def answered(self, conversations: Sequence[Turns], max_length: int, names: Sequence[str] = ()) -> tuple[Rows, int]:
        """Encode each conversation as one row, in which only the assistant's turns are targets.

        `names` says where each conversation is in its file, for messages.
        """
        texts = [self.template.text(turns) for turns in conversations]
        spans = [self.template.answer_spans(*pair) for pair in zip(conversations, texts, strict=True)]
        heads = self._prompts(
            [text[:at] for text, own in zip(texts, spans, strict=True) for span in own for at in span]
        )
        wholes = list(self._documents(texts) if self.template.tokenizer is None else self._chats(texts))
        rows, cut = self._padded(wholes, max_length, self.end)
        labels = torch.full_like(rows.columns["input_ids"], IGNORE)
        for number, (whole, turns) in enumerate(zip(wholes, conversations, strict=True)):
            given = [turn.given for turn in turns if turn.role == "assistant"]
            # A token that spans the seam between a prompt and its answer belongs to the answer.
            edges = [shared_length(whole, next(heads)) for _ in range(2 * len(given))]
            targets = _targets([*edges[:-1], len(whole)], given, self.template.marked(turns))
            if (first := int(targets.argmax())) >= max_length:
                raise UserError(
                    f"{names[number] + ': its' if names else 'A'} question has {first:,} tokens, which leaves no "
                    f"room for its answer in data.max_length={max_length}. Raise that."
                )
            places = np.flatnonzero(targets[:max_length])
            labels[number, places] = rows.columns["input_ids"][number, places]
        return Rows(rows.columns | {"labels": labels}, text=True), cut

    def plain(self, texts: Sequence[str], most: int | None = None) -> list[list[int]]:
        """Encode the first `most` tokens of each text, after any start token, with no template and no end token."""
        return [self._added[0] + ids[:most] for ids in self._bare(texts)]

    def rows(self, sequences: Sequence[Sequence[int]]) -> Rows:
        return self._padded(sequences, max(map(len, sequences)), self.end)[0]

    def prompts(self, conversations: Sequence[Turns]) -> list[list[int]]:
        """Encode the prompt from which the model generates each conversation's last answer."""
        return list(self._prompts([self.template.text(turns[:-1]) for turns in conversations]))

    def labelled(
        self, texts: Sequence[str], seconds: Sequence[str] | None, labels: Sequence[int], max_length: int
    ) -> tuple[Rows, int]:
        """Encode a classifier's rows. With `seconds`, each row is a pair of texts."""

        def encoded(length: int) -> Any:
            return self.tokenizer(list(texts), seconds and list(seconds), truncation=True, max_length=length)

        cut, found = sum(len(ids) > max_length for ids in encoded(max_length + 1)["input_ids"]), encoded(max_length)
        columns = self._padded(found["input_ids"], max_length, self.tokenizer.pad_token_id)[0].columns
        if seconds and any(map(any, found.get("token_type_ids", ()))):
            columns["token_type_ids"] = torch.from_numpy(_filled(found["token_type_ids"], max_length, 0)[0])
        return Rows(columns | {"labels": torch.tensor(labels)}, text=True), cut

    def is_text(self, tokens: np.ndarray, framed: bool = False) -> np.ndarray:
        """Mark the tokens that are a row's own text: no special token and, if `framed`, none of the template's."""
        own = ~np.isin(tokens, self._special)
        for added in (ids for ids in self._frame if framed and 1 < len(ids) <= len(tokens)):
            for start in np.flatnonzero((np.lib.stride_tricks.sliding_window_view(tokens, len(added)) == added).all(1)):
                own[start : start + len(added)] = False
        return own

    @property
    def end(self) -> int:
        """The token that ends a document: end-of-sequence (EOS), or the separator (SEP) for a tokenizer like BERT's."""
        return self.tokenizer.sep_token_id if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end a generated answer."""
        return sorted({self.end, *self._added[1], *(token for token in self._frame[1] if token in self._special)})

    def _documents(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Encode each text with the tokenizer's special tokens and an end token, adding none that it already has."""
        opening, closing = self._added
        for ids in self._bare(texts):
            ids = ids if ids[: len(opening)] == opening else opening + ids
            ids = ids if ids[len(ids) - len(closing) :] == closing else ids + closing
            yield ids if ids[-1:] == [self.end] else [*ids, self.end]

    def _chats(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Encode chats, whose template has already written the special tokens.

        An end token is added only if the template ends an answer with no special token, or if `Template.ends` is set.
        """
        ending = [] if set(self._frame[1]) & set(self._special) else [self.end]
        return (
            ids + ([self.end] if self.template.ends and ids[-1] != self.end else ending) for ids in self._bare(texts)
        )

    def _prompts(self, texts: Sequence[str]) -> Iterator[list[int]]:
        opening = self._added[0] if self.template.tokenizer is None else []
        return (ids if ids[: len(opening)] == opening else opening + ids for ids in self._bare(texts))

    def _bare(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), 1000):
            yield from self.tokenizer(
                list(texts[start : start + 1000]), add_special_tokens=False, verbose=False
            ).input_ids

    @cached_property
    def _added(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer itself puts before a text, and after it."""
        (bare,), whole = self._bare(["a"]), self.tokenizer("a").input_ids
        start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @cached_property
    def _frame(self) -> list[list[int]]:
        """The tokens of `Template.frame`."""
        if self.template.tokenizer is None and not self.template.frame[1]:
            return [[], []]
        word, *parts = self._bare(["a", *(f"a{part}" for part in self.template.frame)])  # some tokenizers mark a start
        return [ids[shared_length(word, ids) :] for ids in parts]

    @cached_property
    def _special(self) -> list[int]:
        extra = self.tokenizer.added_tokens_decoder  # Gemma's includes the line break, which counts as text
        added = [number for number, token in extra.items() if token.special]
        in_frame = [token for ids in self._frame for token in ids if token in extra and extra[token].content.strip()]
        return sorted({*self.tokenizer.all_special_ids, *added, *in_frame})

    def _padded(self, sequences: Sequence[Sequence[int]], max_length: int, filler: int) -> tuple[Rows, int]:
        return self._rows(*_filled(sequences, max_length, filler)), sum(len(ids) > max_length for ids in sequences)

    def _rows(self, ids: np.ndarray, lengths: np.ndarray) -> Rows:
        if self.embeddings is not None and (highest := int(ids.max(initial=0))) >= self.embeddings:
            named = f" ({self.tokenizer.convert_ids_to_tokens(highest)})" * (highest in self.tokenizer.all_special_ids)
            raise UserError(
                f"The rows hold the token number {highest:,}{named}, and "
                f"the model has embeddings for a vocabulary of only {self.embeddings:,}. Save the model again after "
                "`resize_token_embeddings`, or use its own tokenizer."
            )
        mask = np.arange(ids.shape[1]) < lengths[:, None]
        return Rows({"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}, text=True)


def _targets(edges: Sequence[int], given: Sequence[bool], marked: Sequence[int] | None) -> np.ndarray:
    """Mark a row's targets: the assistant's turns between pairs of `edges`, or else what the template has `marked`.

    The turns that are only `given` are left out, and so is each marked run that touches one.
    """
    own, context = np.zeros((2, edges[-1]), bool)
    for start, end, is_given in zip(edges[::2], edges[1::2], given, strict=True):
        (context if is_given else own)[start:end] = True
    if marked is None:
        return own
    mask = np.pad(np.array(marked, bool), (0, len(own) - len(marked)))
    runs = np.cumsum(~mask)
    return mask & (~np.isin(runs, runs[mask & context]) | own)


def _filled(sequences: Sequence[Sequence[int]], max_length: int, filler: int) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([min(len(sequence), max_length) for sequence in sequences], dtype=int)
    if len(lengths) * lengths.max(initial=0) > max(_MOST_CELLS, 20 * lengths.sum()):
        raise UserError(
            f"One of {len(lengths):,} rows has {lengths.max():,} tokens, where most have {np.median(lengths):,.0f}. "
            "Padding all to its length would take too much memory. Split the longest rows, or set data.max_length."
        )
    ids = np.full((len(sequences), lengths.max(initial=0)), filler, dtype=np.int32)
    for row, sequence, length in zip(ids, sequences, lengths, strict=True):
        row[:length] = sequence[:length]
    return ids, lengths
