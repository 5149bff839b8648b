import pytest
import torch
from torch.nn import functional as F

from unlearn_lab.models.fast import head, kernels
from unlearn_lab.models.fast.head import target_log_probs


@pytest.mark.parametrize("kernel", ["fused", "tiles", "onednn"])
@pytest.mark.parametrize(("biased", "cap"), [(False, None), (True, None), (True, 3.0)])
def test_values_and_gradients_equal_plain_logits(monkeypatch, kernel, biased, cap):
    if kernel == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: kernel == "onednn")
    if kernel == "tiles":
        monkeypatch.setattr(head, "MOST_KEPT", 10**6)  # so some tiles are kept, and others computed again
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((1100, 8), (2500, 8), (2500,)))
    targets, upstream = torch.randint(2500, (1100,)), torch.randn(1100)
    leaves = [hidden, weight, bias] if biased else [hidden, weight]
    weight.requires_grad_(kernel != "fused")

    fast = target_log_probs(hidden, weight, targets, bias if biased else None, cap)
    logits = F.linear(*(leaf.double() for leaf in leaves))
    plain = -F.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="none").float()

    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=1e-5)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = (torch.autograd.grad(values, leaves, upstream) for values in (fast, plain))
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=1e-4)


def test_a_target_far_below_the_largest_logit_has_its_exact_loss():
    torch.manual_seed(0)
    hidden, weight, targets = 40 * torch.randn(30, 8), torch.randn(900, 8), torch.randint(900, (30,))
    plain = -F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert plain.min() < -200
    torch.testing.assert_close(target_log_probs(hidden, weight, targets), plain)


def test_training_in_bfloat16_gives_no_probability_above_one():
    torch.manual_seed(0)
    weight = torch.randn(500, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert target_log_probs(5 * weight[:200], weight, torch.arange(200)).max() < 1e-3


@pytest.mark.parametrize("trains", [False, True])
def test_few_logits_are_kept_for_the_backward_pass(monkeypatch, trains):
    monkeypatch.setattr(head, "MOST_KEPT", 300_000)
    hidden, weight = torch.randn(300, 8, requires_grad=True), torch.randn(2000, 8, requires_grad=trains)
    node = (total := head.log_sum_exp(hidden, weight, None)).grad_fn
    assert max(tensor.numel() for tensor in node.saved_tensors if tensor is not None) <= weight.numel()
    assert sum(tile.numel() for tile in node.kept) <= 300_000 * trains < len(total) * len(weight)


@pytest.mark.parametrize(
    ("vendor", "vectors", "preferred"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_onednn_is_chosen_only_where_it_is_faster(tmp_path, monkeypatch, vendor, vectors, preferred):
    (tmp_path / "cpuinfo").write_text(f"vendor_id : {vendor}")
    monkeypatch.setattr(kernels, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    assert kernels.prefers_onednn.__wrapped__() == (preferred and torch.backends.mkldnn.is_available())
