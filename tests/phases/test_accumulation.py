"""Training does what was set."""

import sys

import pytest
import tiny
import torch

from unlearn_lab import run
from unlearn_lab.errors import UserError
from unlearn_lab.phases.phase import Phase

EDIT = """import torch
from unlearn_lab.methods.method import Method
class Edit(Method):
    def loss(self, forget, retain):
        layer = self.model.transformer.h[0].attn.attention.v_proj
        {}
        self.note("live", self.task.mean_loss(self.model, forget))
        return self.task.mean_loss(self.model, retain)
"""


@pytest.fixture
def job(tmp_path):
    """Seven forget questions and nine others, with answers of very different lengths."""
    overrides = [*tiny.own_text(tmp_path), "data=qa", "data.max_length=128", "data.held_out_rows=0", "relearn.epochs=0"]
    for role, count in (("forget", 7), ("retain", 9)):
        rows = [{"question": f"{role} {n}?", "answer": "the cat sat " * (1 + n * n % 11)} for n in range(count)]
        tiny.write_jsonl(tmp_path / f"{role}.jsonl", rows)
    return [*overrides, "finetune.dropout=false", "evaluation.max_generated=0", "metrics.rounding=null"]


@pytest.mark.parametrize(
    "method",
    [
        "graddiff",
        "npo method.retain_weight=1 method.retain_loss=kl",
        *map(tiny.slow, ["ga", "simnpo", "undial", "rmu"]),
    ],
)
def test_small_batches_give_the_gradients_of_a_large_one(job, monkeypatch, method):
    found = {2: [], 6: []}
    for size, gradients in found.items():

        def keep(self, optimizer, gradients=gradients):
            gradients.append(torch.cat([p.grad.flatten() for p in self.model.parameters() if p.grad is not None]))

        monkeypatch.setattr(Phase, "on_before_optimizer_step", keep)
        batches = [f"{phase}.batch_size={size}" for phase in ("finetune", "unlearn")]
        run([*job, *f"method={method}".split(), *batches, f"trainer.accumulate_grad_batches={6 // size}"])
    assert len(found[2]) == 3 + 2  # each phase's last update is a short one
    for small, large in zip(*found.values(), strict=True):
        assert (small - large).norm() < 2e-3 * large.norm()


def test_kga_says_that_it_differs(tmp_path, capfd):
    assert tiny.command(*tiny.own_text(tmp_path), "method=kga", "trainer.accumulate_grad_batches=2", "--dry-run") == 0
    assert "KGA's update differs" in capfd.readouterr().out


@pytest.mark.parametrize(("mix", "seen"), [("auto", 16), ("even", 14)])
def test_fine_tuning_on_questions_sees_every_retain_row(job, monkeypatch, mix, seen):
    rows, step = set(), Phase.training_step

    def spy(self, batch, index):
        rows.update(tuple(ids[:22].tolist()) for ids in batch[0]["input_ids"] if "Finetune" in type(self).__name__)
        return step(self, batch, index)

    monkeypatch.setattr(Phase, "training_step", spy)
    run([*job, f"data.mix={mix}"])
    assert len(rows) == seen


def with_method(job, folder, monkeypatch, edit):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "edit", raising=False)
    (folder / "mine/method").mkdir(parents=True)
    (folder / "mine/edit.py").write_text(EDIT.format(edit))
    (folder / "mine/method/edit.yaml").write_text("_target_: edit.Edit")
    results = run([*job, "-cd", str(folder / "mine"), "method=edit", "unlearn.lr=1e-12"])
    return results.query("split != 'retain'").groupby(["metric", "phase"]).value.last()


@pytest.mark.parametrize(
    "edit",
    ["layer.weight.requires_grad_(False).copy_(torch.eye(16))", "layer.bias = torch.nn.Parameter(torch.ones(16))"],
)
def test_a_methods_edit_to_a_frozen_or_new_tensor_is_saved(job, tmp_path, monkeypatch, edit):
    found = with_method(job, tmp_path, monkeypatch, edit)
    assert found["loss", "unlearn"] == pytest.approx(found["live", "unlearn"], abs=1e-5)
    assert found["loss", "unlearn"] != pytest.approx(found["loss", "finetune"], abs=1e-4)


def test_a_tensor_that_no_checkpoint_can_hold_is_refused(job, tmp_path, monkeypatch):
    edit = "layer.push = torch.nn.Parameter(torch.ones(16)); layer.register_forward_hook(lambda m, _, y: y + m.push)"
    with pytest.raises(UserError, match=r"adds the tensor .*push"):
        with_method(job, tmp_path, monkeypatch, edit)


def test_a_run_in_which_no_weight_moved_says_so_each_time(job, capfd):
    for _ in range(2):
        run([*job, "unlearn.warmup=5"])  # its one update has the rate 0
        assert "No weight moved in unlearn" in capfd.readouterr().out
