"""The anchored LLC by a long plain chain, which shares no code with the product, and small models to try it on.

The chain is Hamiltonian Monte Carlo on all rows at once, with no preconditioner and with a Metropolis correction.
"""

import copy
import math

import numpy as np
import tiny
import torch


def case(family, updates, seed=0, rows=40, **shape):
    """A model of two blocks and its rows. After a few hundred `updates` on them it is confident."""
    depth = {"gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]]}, "gpt2": {"n_layer": 2}}
    depth = depth.get(family, {"n_layers" if family == "distilbert" else "num_hidden_layers": 2})
    model = tiny.model(family, seed, **depth | shape)
    records = tiny.records(family, [6 + number % 5 for number in range(rows)], seed)
    batch, optimizer = tiny.batch(records), torch.optim.AdamW(model.parameters(), 1e-2)
    labels = batch.get("labels", batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
    for _ in range(updates):
        model(**batch | {"labels": labels}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, records


def divergence(model, records, targets=None):
    """A function that gives the mean divergence of the model's predictions from those that it makes now."""
    batch = tiny.batch(records)
    real = torch.ones(len(records), 1) if "labels" in batch else batch["attention_mask"][:, 1:]
    real = real if targets is None else targets[:, 1 : real.shape[1] + 1] != -100

    def log_p():
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return (logits[:, None] if "labels" in batch else logits[:, :-1]).double().log_softmax(-1)

    anchor = log_p().detach()
    return lambda: (((anchor.exp() * (anchor - log_p())).sum(-1) * real).sum(1) / real.sum(1)).mean()


def plain_llc(model, records, names, n_beta, localization, gradients, seed=0, targets=None):
    """The mean of n_beta * K and its standard error, after about this many `gradients`. The first third is burn-in.

    If `names` is a dictionary, it gives the index of each parameter's entries that move. `targets` has -100 at
    the tokens that are not scored.
    """
    model, rng = copy.deepcopy(model).requires_grad_(False), np.random.default_rng(seed)
    weights = [model.get_parameter(name).requires_grad_() for name in names]
    of_model = divergence(model, records, targets)
    centre = torch.nn.utils.parameters_to_vector(weights).detach()
    masks = [torch.zeros_like(weight, dtype=torch.bool) for weight in weights]
    for name, mask in zip(names, masks, strict=True):
        mask[names[name] if isinstance(names, dict) else ...] = True
    free = torch.cat([mask.flatten() for mask in masks]).nonzero()[:, 0]

    def at(x):  # x is the move in units of the prior's spread
        torch.nn.utils.vector_to_parameters(centre.index_add(0, free, x.float() / math.sqrt(localization)), weights)
        energy = n_beta * of_model()
        slopes = torch.autograd.grad(energy, weights, materialize_grads=True)
        return energy.item(), torch.cat([s.flatten() for s in slopes])[free] / math.sqrt(localization) + x

    x, step, spent, draws = torch.zeros(len(free), dtype=torch.float64), 0.01, 0, []
    energy, gradient = at(x)
    while spent < gradients:
        start = torch.from_numpy(rng.standard_normal(len(x)))
        size = step * rng.uniform(0.6, 1.2)
        leaps = min(math.ceil(rng.uniform(0.8, 1.8) / size), 40)
        y, momentum, slope = x, start, gradient
        for _ in range(leaps):
            momentum = momentum - size / 2 * slope
            new, slope = at(y := y + size * momentum)
            momentum = momentum - size / 2 * slope
        excess = new - energy + float(y @ y - x @ x + momentum @ momentum - start @ start) / 2
        chance = math.exp(min(-excess, 0)) if math.isfinite(excess) else 0
        if rng.uniform() < chance:
            x, energy, gradient = y, new, slope
        spent += leaps
        if spent < gradients / 3:
            step *= math.exp(0.5 * (chance - 0.75))
        else:
            draws.append(energy)
    means = [part.mean() for part in np.array_split(np.array(draws), 12)]
    return float(np.mean(draws)), float(np.std(means, ddof=1) / math.sqrt(len(means)))
