import pytest
import torch
from torch.nn import functional as F

from unlearn_lab.models import kernels
from unlearn_lab.models.head import target_log_probs


@pytest.mark.parametrize("kernel", ["fused", "tiles", "onednn"])
@pytest.mark.parametrize(("biased", "cap"), [(False, None), (True, None), (True, 3.0)])
def test_values_and_gradients_equal_plain_logits(monkeypatch, kernel, biased, cap):
    if kernel == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: kernel == "onednn")
    if kernel == "tiles":
        monkeypatch.setattr(kernels, "attend", lambda *_: None)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((1100, 8), (2500, 8), (2500,)))
    targets, upstream = torch.randint(2500, (1100,)), torch.randn(1100)
    leaves = [hidden, weight, bias] if biased else [hidden, weight]

    fast = target_log_probs(hidden, weight, targets, bias if biased else None, cap)
    logits = F.linear(*(leaf.double() for leaf in leaves))
    plain = -F.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets, reduction="none").float()

    torch.testing.assert_close(fast, plain, atol=2e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(values, leaves, upstream) for values in (fast, plain))
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=1e-4)


def test_no_logits_are_kept_for_the_backward_pass():
    hidden, weight = torch.randn(300, 8, requires_grad=True), torch.randn(2000, 8, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        target_log_probs(hidden, weight, torch.zeros(300, dtype=torch.long))
    assert max(sizes) <= weight.numel()


@pytest.mark.parametrize(
    ("vendor", "vectors", "preferred"),
    [("AuthenticAMD", "AVX512", True), ("AuthenticAMD", "AVX2", False), ("GenuineIntel", "AVX512", False)],
)
def test_onednn_is_chosen_only_where_it_is_faster(tmp_path, monkeypatch, vendor, vectors, preferred):
    (tmp_path / "cpuinfo").write_text(f"vendor_id : {vendor}")
    monkeypatch.setattr(kernels, "Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    assert kernels.prefers_onednn.__wrapped__() == (preferred and torch.backends.mkldnn.is_available())
