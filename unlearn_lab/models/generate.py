"""Generates a language model's answers, greedily by default."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, StoppingCriteria

from unlearn_lab.models.fast.modules import accelerate, shadow
from unlearn_lab.models.fast.shared_tokens import shared_tokens
from unlearn_lab.models.half_precision import NARROW
from unlearn_lab.models.limits import length_boundary, vocabulary_size
from unlearn_lab.models.pass_sizes import GPU, MOST_SAMPLED, MOST_WIDENED, generated_bytes, share

_MOST_TOKENS = 2**14  # in one batch, roughly


def stops_of(model: Any, others: Sequence[int]) -> list[int]:
    """List the tokens that end a generated answer: the model's own, and these `others`."""
    own = model.generation_config.eos_token_id
    return sorted({*others, *([own] if isinstance(own, int) else own or ())})


@torch.no_grad()
def greedy_answers(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limits: Sequence[int],
    stops: Sequence[int],
    context: int | None,
    sample: bool = False,
    at_once: int = 32,
) -> list[list[int]]:
    """Generate the tokens that follow each prompt, up to and including the first of `stops`.

    An answer has at most its prompt's limit of tokens, and fits in the model's `context` together with the prompt. So
    it does not depend on the other prompts. The model must not have been through `fast.modules.accelerate`, since the
    prompts are padded on the left. With `sample`, each token is drawn from the whole distribution, by the global
    generator.
    """
    context, model = context or 10**9, _widened_once(model)
    rooms = [min(limit, context - len(prompt)) for prompt, limit in zip(prompts, limits, strict=True)]
    # A fresh config drops the model's own settings, which may ask for sampling.
    model.generation_config = GenerationConfig(eos_token_id=list(stops), pad_token_id=stops[0])
    drawing: dict[str, Any] = {"do_sample": True, "top_k": 0} if sample else {}
    answers: list[list[int]] = [[] for _ in prompts]
    pads = _ignores_padding(model, prompts[0][:2])
    if (boundary := length_boundary(model)) and max(map(len, prompts)) + max(rooms) > boundary:
        pads = False
    most = max(int(share() * min(at_once, MOST_SAMPLED // vocabulary_size(model))), 1)
    tokens = share() * min(_MOST_TOKENS, GPU.bytes // generated_bytes(model.config))
    for chosen in _batches([len(prompt) for prompt in prompts], rooms, context, pads, most, tokens):
        while chosen:
            rows = [torch.tensor([*prompts[row], *answers[row]], device=model.device) for row in chosen]
            given = pad_sequence(rows, batch_first=True, padding_side="left")
            mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
            room = max(rooms[row] - len(answers[row]) for row in chosen)
            options = drawing or {"stopping_criteria": [_MostlyEnded(given.shape[1], room, stops)] * (not boundary)}
            with shared_tokens(model, given.masked_fill(mask == 0, -1)):
                found = model.generate(
                    input_ids=given, attention_mask=mask, max_new_tokens=room, use_cache=True, **options
                )
            for row, new in zip(chosen, found[:, given.shape[1] :].tolist(), strict=True):
                length = next((at + 1 for at, token in enumerate(new) if token in stops), room)
                answers[row] = [*answers[row], *new[:length]][: rooms[row]]
            chosen = [row for row in chosen if len(answers[row]) < rooms[row] and answers[row][-1] not in stops]
    return answers


class _MostlyEnded(StoppingCriteria):
    """Stops a batch once it is cheaper to start its unfinished rows again than to carry the finished ones along."""

    def __init__(self, start: int, room: int, stops: Sequence[int]) -> None:
        self.start, self.room, self.stops = start, room, torch.tensor(stops)

    def __call__(self, ids: Any, scores: Any, **_: Any) -> Any:
        ended = torch.isin(ids[:, self.start :], self.stops.to(ids.device)).any(1)
        left = self.room - (ids.shape[1] - self.start)
        return (ended.sum() * left > 2 * (~ended).sum() * ids.shape[1]).expand(len(ids))


def _widened_once(model: Any) -> Any:
    """Return a float32 copy of a small 16-bit model, which would otherwise widen each matrix for every token."""
    small = model.device.type == "cpu" and model.num_parameters() <= MOST_WIDENED
    narrow = any(weight.dtype in NARROW for weight in model.parameters())
    return accelerate(shadow(model), any_padding=True) if small and narrow else model


def _ignores_padding(model: Any, prompt: Sequence[int]) -> bool:
    """Whether padding on the left leaves the logits as they are. It does not in RWKV, or in BART's decoder."""
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    ids, mask = torch.tensor([[[0, 0, *prompt]], [[0, 0, *[1] * len(prompt)]]], device=model.device)
    padded, bare = (model.generate(input_ids=ids[:, at:], attention_mask=mask[:, at:], **options) for at in (0, 2))
    return torch.allclose(padded.logits[0], bare.logits[0], rtol=1e-4, atol=1e-4)


def _batches(
    lengths: Sequence[int], rooms: Sequence[int], context: int, pad: bool, most: int, tokens: float
) -> Iterator[list[int]]:
    """Batch prompts of similar lengths, such that a batch's longest prompt and longest answer fit in the context."""
    chosen: list[int] = []
    for row in sorted((row for row, room in enumerate(rooms) if room > 0), key=lengths.__getitem__):
        unfit = (
            lengths[row] + rooms[other] > context or (lengths[row] != lengths[other] and not pad) for other in chosen
        )
        if len(chosen) == most or len(chosen) * (lengths[row] + rooms[row]) > tokens or any(unfit):
            yield chosen
            chosen = []
        chosen.append(row)
    if chosen:
        yield chosen
