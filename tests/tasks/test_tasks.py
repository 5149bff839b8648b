import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from unlearn_lab.errors import Notice
from unlearn_lab.models.blocks import blocks, mlp_output
from unlearn_lab.models.fast import kernels
from unlearn_lab.models.fast.modules import accelerate
from unlearn_lab.tasks.kinds import task_for


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_row_losses_equal_transformers_own_on_each_unpadded_row(family):
    network, rows = tiny.model(family), tiny.records(family)
    expected = [
        network(input_ids=row["input_ids"][None], labels=row.get("labels", row["input_ids"])[None]).loss for row in rows
    ]
    found = task_for(network).row_loss(accelerate(network), tiny.batch(rows))
    torch.testing.assert_close(found, torch.stack(expected))


@given(st.sampled_from(["gpt_neo", "gpt_neox", "distilbert"]), st.integers(0, 6), st.integers(0, 6), st.integers(0, 49))
def test_padding_changes_no_loss(family, left, right, filler):
    network, rows = accelerate(tiny.model(family)), tiny.records(family)
    padded = [
        row
        | {
            "input_ids": torch.nn.functional.pad(row["input_ids"], (left, right), value=filler),
            "attention_mask": torch.nn.functional.pad(torch.ones_like(row["input_ids"]), (left, right)),
        }
        for row in rows
    ]
    alone = torch.cat([-tiny.plain_log_probs(network, row)[1] for row in rows]).mean()
    torch.testing.assert_close(task_for(network).mean_loss(network, tiny.batch(padded)), alone)


def test_a_real_end_of_text_token_is_a_target():
    rows = [{"input_ids": torch.tensor([5, 0, 7, 0])}, {"input_ids": torch.tensor([5, 0])}]
    assert task_for(tiny.model()).counts(tiny.batch(rows)).tolist() == [3, 1]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
def test_fast_modules_give_the_plain_gradients(monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    monkeypatch.setattr(kernels, "_ONEDNN_FROM", 0)
    plain, fast, batch = tiny.model(), accelerate(tiny.model()), tiny.batch(tiny.records(lengths=(14, 14)))
    plain(**batch, labels=batch["input_ids"]).loss.backward()
    task_for(fast).mean_loss(fast, batch).backward()
    torch.testing.assert_close([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()])


def test_a_head_that_scales_its_logits_gets_the_plain_path_and_a_notice():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GraniteConfig(vocab_size=tiny.VOCABULARY, logits_scaling=0.1, **sizes)
    network, rows = transformers.GraniteForCausalLM(config).eval(), tiny.records(lengths=(6,))
    with pytest.warns(Notice, match="plain head"):
        task = task_for(network)
    torch.testing.assert_close(task.log_probs(network, tiny.batch(rows))[0], tiny.plain_log_probs(network, rows[0])[1])


@pytest.mark.parametrize(
    ("family", "name"),
    list(
        zip(
            tiny.FAMILIES,
            ["mlp.c_proj", "mlp.dense_4h_to_h", "mlp.c_proj", "mlp.down_proj", "output.dense", "ffn.lin2"],
            strict=True,
        )
    ),
)
def test_the_mlp_output_matrix_is_found_by_its_role(family, name):
    block = blocks(tiny.model(family))[1]
    assert mlp_output(block) is block.get_parameter(f"{name}.weight")
