"""A data set held as tensors, and the batches cut from it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from unlearn_lab.errors import UserError

Batch = dict[str, Tensor]
IGNORE = -100  # the label of a position that is not a target, as in transformers
_NOMINAL_LENGTH = 4  # for sizing batches, a row that is not text counts as this many tokens
_PADDING = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": IGNORE}


@dataclass(frozen=True, eq=False)
class Rows:
    """Holds a data set as columns of equal length.

    With `text`, the columns are right-padded tokens, and each batch is cut to its longest row.
    """

    columns: Batch
    text: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __add__(self, other: "Rows") -> "Rows":
        columns = {name: _stack(name, [*column, *other.columns[name]]) for name, column in self.columns.items()}
        return Rows(columns, self.text)

    def take(self, index: np.ndarray | Sequence[int]) -> "Rows":
        chosen = torch.as_tensor(np.asarray(index), dtype=torch.long)
        return Rows({name: column[chosen] for name, column in self.columns.items()}, self.text)

    def crop(self, tokens: int) -> "Rows":
        """Keep the first `tokens` tokens of each row."""
        if not self.text:
            return self
        return Rows({name: c[:, :tokens] if _is_tokens(name, c) else c for name, c in self.columns.items()}, True)

    def batch(self, index: np.ndarray | Sequence[int], device: torch.device | str = "cpu") -> Batch:
        rows = self.take(index)
        columns = rows.columns
        if self.text:
            columns = rows.crop(int(columns["attention_mask"].sum(1).max())).columns
            columns = {name: c.long() if _is_tokens(name, c) else c for name, c in columns.items()}
        early = torch.device(device).type == "cuda"  # Apple's GPU may read the rows after their memory is reused
        return {name: column.to(device, non_blocking=early) for name, column in columns.items()}

    def batches(self, device: torch.device | str = "cpu", tokens: int = 2048) -> Iterator[Batch]:
        """Yield all rows, in batches of about `tokens` tokens whose rows have similar lengths."""
        return (self.batch(index, device) for index in self._groups(tokens))

    def map(
        self,
        function: Callable[[Batch], Tensor],
        device: torch.device | str = "cpu",
        tokens: int = 2048,
        boundary: int | None = None,
    ) -> Tensor:
        """Apply `function` to each batch, and return its per-row values in the rows' order, on the CPU.

        Rows of more than `boundary` tokens share no batch with shorter ones.
        """
        groups = list(self._groups(tokens, boundary))
        values = torch.cat([function(self.batch(index, device)).detach().cpu() for index in groups])
        return values[np.argsort(np.concatenate(groups))]

    def _groups(self, tokens: int, boundary: int | None = None) -> Iterator[np.ndarray]:
        lengths = self.columns["attention_mask"].sum(1).numpy() if self.text else np.full(len(self), _NOMINAL_LENGTH)
        for order in np.split(np.argsort(-lengths, kind="stable"), [(lengths > (boundary or 0)).sum()]):
            while len(order):
                group, order = np.split(order, [max(tokens // lengths[order[0]], 1)])
                yield group

    @cached_property
    def digest(self) -> str:
        return tensor_digest(self.columns)

    @classmethod
    def collect(cls, dataset: Any, index: Iterable[int] | None = None, *, text: bool) -> "Rows":
        """Read the rows `index` (all by default) of a data set whose rows are dicts of tensors or lists of numbers."""
        if len(dataset) == 0:
            raise UserError("The data set has no rows.")
        index = list(range(len(dataset)) if index is None else index)
        if isinstance(dataset, Rows):
            return dataset.take(index)
        records = [_tensors(dataset[int(i)]) for i in index]
        if text:
            records = [_unpadded(record) for record in records]
        return cls({name: _stack(name, [record[name] for record in records]) for name in records[0]}, text)


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_tokens(name: str, column: Tensor) -> bool:
    return name in _PADDING and column.ndim == 2


def _tensors(record: Any) -> Batch:
    if not isinstance(record, Mapping):
        raise UserError(f"A data set's rows must be dicts of tensors; this one's are of type {type(record).__name__}.")
    return {name: torch.as_tensor(value).cpu() for name, value in record.items() if _is_numeric(value)}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor) or np.asarray(value).dtype.kind in "biuf"


def _unpadded(record: Batch) -> Batch:
    """Strip a row's padding, whichever side it is on."""
    if "input_ids" not in record:
        raise UserError("The rows have no `input_ids`. Tokenise them, or pass `loss=`.")
    if "label" in record and "labels" not in record:
        record = {**record, "labels": record["label"]}
    real = record.get("attention_mask", torch.ones_like(record["input_ids"])).bool()
    record = {**record, "attention_mask": real}
    return {name: value[real] if value.ndim else value for name, value in record.items() if name in _PADDING}


def _stack(name: str, values: list[Tensor]) -> Tensor:
    if len({value.shape for value in values}) == 1:
        return torch.stack(values)
    if name not in _PADDING:
        raise UserError(f"Column {name!r} differs in shape between rows. Pad it to one shape.")
    return pad_sequence(values, batch_first=True, padding_value=_PADDING[name])
