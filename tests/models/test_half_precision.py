"""A model in 16 bits computes what its widened, merged twin does."""

import copy

import pytest
import tiny
import torch

from unlearn_lab.evaluation.compare import weight_gaps
from unlearn_lab.models import half_precision, pass_sizes
from unlearn_lab.models.fast.modules import checkpoint_blocks, shadow
from unlearn_lab.models.lora import adaptable
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.tasks.kinds import task_for


def twins(family, dtype=torch.bfloat16):
    small = half_precision.keep_narrow(tiny.model(family).to(dtype))
    wide = tiny.model(family).to(dtype).float()
    for name, layer in adaptable(small).items():
        outputs, inputs = layer.weight.shape if isinstance(layer, torch.nn.Linear) else layer.weight.T.shape
        inner, outer = torch.randn(2, inputs) / 99, torch.randn(outputs, 2) / 99
        half_precision.add_delta(layer, inner, outer)
        change = outer @ inner
        wide.get_submodule(name).weight.data += change if isinstance(layer, torch.nn.Linear) else change.T
    return small, wide


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_losses_and_gradients_are_those_of_float32(family, dtype, monkeypatch):
    monkeypatch.setattr(pass_sizes, "CPU", pass_sizes.CPU._replace(widened=100))
    (small, wide), batch = twins(family, dtype), tiny.batch(tiny.records(family))
    task, found = task_for(wide), []
    assert task_for(small) == task
    for model in (small, wide):
        model.requires_grad_(False)
        lowest = next(p for name, p in model.named_parameters() if ".0." in name and p.ndim == 1).requires_grad_()
        found.append([loss := task.mean_loss(model, batch), *torch.autograd.grad(loss, lowest)])
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(shadow(small).state_dict(), wide.state_dict())
    assert weight_gaps(small, wide)["distance"]["all"] < 1e-7
    assert small.get_input_embeddings().weight.dtype == dtype


def test_rounding_reads_the_adapter_and_writes_into_no_shared_weight():
    small, wide = twins("llama")
    before = [(weight := small.model.layers[0].mlp.up_proj.weight).detach(), weight.detach().clone()]
    rounded = shadow(round_weights(small, 4)).state_dict()
    torch.testing.assert_close(rounded, round_weights(wide, 4).state_dict(), atol=0, rtol=2**-8)
    assert torch.equal(*before)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_checkpointed_blocks_give_the_same_gradients_with_dropout_and_keep_less(family):
    plain, batch, found, kept = tiny.model(family), tiny.batch(tiny.records(family)), [], []
    task, saving = task_for(plain), copy.deepcopy(plain)
    checkpoint_blocks(saving)
    for model in (plain, saving):
        torch.manual_seed(0)
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept[-1].append(t.numel()) or t, lambda t: t):
            loss = task.mean_loss(model.train(), batch)
        found.append(torch.autograd.grad(loss, [*model.parameters()]))
    torch.testing.assert_close(*found)
    assert sum(kept[1]) < sum(kept[0]) / 3


def test_a_copy_of_a_checkpointed_model_has_its_own_blocks():
    checkpoint_blocks(model := tiny.model("llama"))
    twin, ids = copy.deepcopy(model), torch.tensor([[1, 2, 3]])
    before = twin(ids, use_cache=False).logits
    model.model.layers[0].mlp.up_proj.weight.data.zero_()
    assert torch.equal(twin(ids, use_cache=False).logits, before)
