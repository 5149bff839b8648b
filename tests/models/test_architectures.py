"""Any architecture, or a clear refusal."""

import pytest
import tiny
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from unlearn_lab.errors import UserError
from unlearn_lab.models.blocks import block_output, blocks, mlp_outputs
from unlearn_lab.models.generate import greedy_answers
from unlearn_lab.models.limits import context_length
from unlearn_lab.models.repository import Repository
from unlearn_lab.models.rounding import round_weights
from unlearn_lab.tasks.causal_lm import LanguageModel
from unlearn_lab.tasks.kinds import task_for

SHAPE = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 0}
WIDE = {"head_dim": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2}


def built(kind, **more):
    torch.manual_seed(0)
    return kind(kind.config_class(**SHAPE | more)).eval()


@pytest.mark.parametrize(
    ("kind", "more", "expected"),
    [
        (hf.Qwen3MoeForCausalLM, WIDE | {"num_experts": 4, "moe_intermediate_size": 8}, "mlp.experts.down_proj"),
        (hf.GptOssForCausalLM, WIDE | {"num_local_experts": 4}, "mlp.experts.down_proj"),
        (hf.Phi3ForCausalLM, {}, "mlp.down_proj.weight"),
        (hf.GPT2LMHeadModel, {"n_inner": 8}, "mlp.c_proj.weight"),
        (hf.OPTForCausalLM, {"ffn_dim": 8, "word_embed_proj_dim": 16}, "fc2.weight"),
    ],
)
def test_the_mlps_output_is_found_and_every_matrix_is_rounded(kind, more, expected):
    model = built(kind, **more)
    assert list(mlp_outputs(blocks(model)[1])) == [expected]
    for name, weight in blocks(model)[1].named_parameters():
        before = weight.data.normal_().clone()
        round_weights(model, 4)
        assert torch.equal(before, weight) == (weight.ndim == 1 or "bias" in name), name


def test_the_real_context_length():
    assert context_length(built(hf.RobertaForSequenceClassification, max_position_embeddings=34)) == 32
    assert context_length(built(hf.GPT2LMHeadModel, n_positions=20)) == 20
    assert context_length(built(hf.BloomForCausalLM)) is None


@pytest.mark.parametrize("kind", [hf.RobertaForCausalLM, hf.BertLMHeadModel])
def test_an_encoder_is_not_scored_as_a_causal_model(kind):
    with pytest.raises(UserError, match="is an encoder"):
        task_for(built(kind))
    assert not task_for(built(kind, is_decoder=True)).classifies


@pytest.mark.parametrize("fault", ["beside", "inside", "pointer"])
def test_an_adapter_is_never_ignored_and_a_pointer_is_named(tmp_path, fault):
    tiny.save_language_model(tmp_path)
    weights, lora = tmp_path / "model.safetensors", {"transformer.h.0.mlp.c_fc.lora_A.weight": torch.ones(2, 16)}
    if fault == "pointer":
        weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    elif fault == "beside":
        save_file(lora, tmp_path / "adapter_model.safetensors")
    else:
        save_file({name: tensor.clone() for name, tensor in load_file(weights).items()} | lora, weights)
    with pytest.raises(UserError, match="LFS" if fault == "pointer" else "adapter"):
        LanguageModel().load(Repository(str(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (hf.RwkvForCausalLM, {}),
        (hf.BartForCausalLM, {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 1.0}),
    ],
)
def test_a_model_that_feels_left_padding_answers_as_it_does_alone(kind, more):
    model, prompts = built(kind, **more), [[5, 6], [7, 8, 9, 10, 11, 12], [13, 14, 15]]
    alone = [greedy_answers(model, [prompt], [6], [49], None)[0] for prompt in prompts]
    assert greedy_answers(model, prompts, [6] * 3, [49], None) == alone


def test_a_block_that_returns_a_list():
    model = built(hf.OpenAIGPTLMHeadModel)
    assert block_output(model, 1, {"input_ids": torch.ones(1, 3).long()}).shape == (1, 3, 16)
