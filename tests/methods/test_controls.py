"""The verdict's controls: a retraining, and the fakes."""

import pytest
import tiny
import torch

from unlearn_lab import run
from unlearn_lab.methods.disguise import Disguise, Refusal
from unlearn_lab.models.rows import Rows


def test_retrain_is_a_retraining_of_its_own_that_no_forget_row_reaches(tmp_path):
    job, found = [*tiny.own_text(tmp_path), "method=retrain", "relearn.epochs=0", "data.mix=all"], []
    for forget, repeat in ((["Tom ran."] * 9, 0), (["Mia sat on a mat."] * 20, 0), (["Tom ran."] * 9, 1)):
        tiny.write_jsonl(tmp_path / "forget.jsonl", forget)
        run([*job, f"method.repeat={repeat}", "finetune.batch_size=4"])
        found.append(tiny.weights(tmp_path / "out", "unlearn"))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)
    assert not all(torch.equal(found[0][name], found[2][name]) for name in found[0])


@pytest.mark.parametrize("kind", [Disguise, Refusal])
def test_the_loss_of_a_fake_equals_a_plain_loop(kind):
    network, retrained, rows = tiny.model(), tiny.model(seed=1), tiny.records()
    parts = dict(zip(Refusal.roles, (rows[:2], rows[2:4], rows[4:5], rows[5:]), strict=True))
    context = {"rows": lambda role: Rows.collect(parts[role], text=True), "helpers": {"control 0": lambda: retrained}}
    method = tiny.bound(kind(), network, **context)
    losses = [[-tiny.plain_log_probs(model, row)[1].mean().item() for row in rows] for model in (network, retrained)]
    gaps = [abs(losses[0][row] - losses[1][row]) for row in (0, 1, 2, 3, 4, 4)]
    expected = sum(gap - 0.05 if gap > 0.1 else 5 * gap**2 for gap in gaps) / 6 + losses[0][5] * (kind is Refusal)
    method._in_hand = [(batch := method._aimed.batch(range(6)), method._aimed, [*range(6)])]
    found = method.objective((batch, tiny.batch(rows[5:])))
    assert found.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("part", "starts"),
    [
        ("first_block", "transformer.h.0."),
        ("head", ("transformer.ln_f", "transformer.wte")),
        ("low_rank", "transformer.h."),
    ],
)
def test_a_disguise_changes_its_part_alone(tmp_path, part, starts):
    fake = ["method=disguise", f"method.part={part}", "method.rank=2", "method.updates_per_epoch=3", "unlearn.lr=1e-2"]
    run([*tiny.own_text(tmp_path), *fake, "relearn.epochs=0"])
    before, after = (tiny.weights(tmp_path / "out", kind) for kind in ("finetune", "unlearn"))
    assert after and all(name.startswith(starts) for name in after)
    if part == "low_rank":
        assert [torch.linalg.matrix_rank(after[name] - before[name], rtol=1e-4) for name in after] == [2] * 4
