"""A language model's greedy answers."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from unlearn_lab.models.rows import IGNORE, Rows

_AT_ONCE = 32


@torch.no_grad()
def greedy_answers(model: Any, rows: Rows, end: int) -> list[list[int]]:
    """What follows each row's question, up to the token `end`, and no longer than the longest row has room for.

    The model must be a plain one: the prompts are padded on the left.
    """
    ids, answer = rows.columns["input_ids"].long(), rows.columns["labels"] != IGNORE
    prompts = [row[:start] for row, start in zip(ids, answer.int().argmax(1), strict=True)]
    positions = getattr(model.config, "max_position_embeddings", None) or 10**9
    model.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=end)  # not the checkpoint's own sampling
    answers: dict[int, list[int]] = {}
    order = np.argsort([len(prompt) for prompt in prompts], kind="stable").tolist()
    for start in range(0, len(order), _AT_ONCE):
        chosen = order[start : start + _AT_ONCE]
        given, mask = (
            pad_sequence([form(prompts[row]) for row in chosen], batch_first=True, padding_side="left").to(model.device)
            for form in (torch.clone, torch.ones_like)
        )
        room = min(int(answer.sum(1).max()), positions - given.shape[1])
        found = model.generate(input_ids=given, attention_mask=mask, max_new_tokens=room, use_cache=True)
        for row, tokens in zip(chosen, found[:, given.shape[1] :].tolist(), strict=True):
            answers[row] = tokens[: [*tokens, end].index(end)]
    return [answers[row] for row in range(len(prompts))]
