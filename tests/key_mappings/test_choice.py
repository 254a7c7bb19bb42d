"""Which built-in table is taken, and the trainers whose names are imitated here because their code is not run."""

import pytest
import torch

from fsdp_convert.checkpoint.skip_reasons import SkippedTensors
from fsdp_convert.errors import ModelError
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.key_mappings.renaming import apply_mapping
from fsdp_convert.tensors.lazy import InMemory
from tests.key_mappings.tables import numbered, renamed, values
from tests.training.assertions import assert_same_tensors, codes

TITAN = {"layers.0.attention.wq.weight": numbered(8, 8), "layers.0.attention.wo.weight": numbered(8, 8)}
MLP = "model.layers.0.mlp"
GATE, UP, DOWN = numbered(2, 3, 8), -numbered(2, 3, 8), numbered(2, 8, 3)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gemma"}, "gemma"),
        ({"model_type": "deepseek_v3", "rope_interleave": False}, "rope_interleave"),
    ],
)
def test_an_architecture_that_the_table_does_not_vouch_for_is_refused(settings, named):
    with pytest.raises(ModelError, match=f"torchtitan.*{named}.*treat_as"):
        renamed(TITAN, **settings)


def test_a_model_that_has_a_trainer_s_names_itself_keeps_them():
    assert list(renamed(TITAN, model_names=TITAN, model_type="internlm2").tensors) == list(TITAN)


def test_a_module_with_a_trainer_s_names_beside_the_model_does_not_choose_a_table():
    own = {f"model.layers.{layer}.mlp.up_proj.weight": numbered(8, 8) for layer in range(3)}
    state = own | {f"draft.{key}": tensor for key, tensor in TITAN.items()}
    assert list(renamed(state, model_names=own, model_type="gemma").tensors) == list(state)


def test_a_config_without_a_model_type_leaves_the_names_alone():
    tensors = {"down_blocks.0.conv.weight": InMemory(numbered(2, 2))}
    assert (
        apply_mapping(
            tensors, {"sample_size": 8}, {"down_blocks.0.conv.weight": (2, 2)}, None, SkippedTensors(), Notes()
        )
        == tensors
    )


def test_each_model_of_a_checkpoint_is_permuted_once():
    result = values(renamed({prefix + key: tensor for prefix in ("", "model.") for key, tensor in TITAN.items()}))
    for prefix in ("", "model."):
        expected = numbered(8, 8)[[0, 2, 1, 3, 4, 6, 5, 7]]
        assert torch.equal(result[f"{prefix}model.layers.0.self_attn.q_proj.weight"], expected)


def test_linguas_tied_head_is_the_head():
    assert "lm_head.weight" in renamed(TITAN | {"output.tied_module.weight": numbered(5, 8)}).tensors


def test_litgpts_older_qkv_has_one_block_for_each_key_value_head():
    q, k, v = numbered(8, 8), -numbered(4, 8), 2 * numbered(4, 8)
    grouped = torch.cat([q[:4], k[:2], v[:2], q[4:], k[2:], v[2:]])
    state = {"transformer.h.0.attn.attn.weight": grouped, "transformer.h.0.norm_2.weight": numbered(8)}
    expected = {f"model.layers.0.self_attn.{name}_proj.weight": part for name, part in zip("qkv", (q, k, v))}
    result = values(renamed(state, num_attention_heads=4, num_key_value_heads=2))
    assert_same_tensors(result, expected, allow_extra=True)


@pytest.mark.parametrize("names", [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")], ids=["veomni", "prime"])
def test_stacked_experts_take_the_form_that_the_model_has(names):
    state = {f"{MLP}.experts.{name}": tensor for name, tensor in zip(names, (GATE, UP, DOWN))}
    fused = {f"{MLP}.experts.gate_up_proj": torch.cat([GATE, UP], 1), f"{MLP}.experts.down_proj": DOWN}
    separate = {
        f"{MLP}.experts.{expert}.{name}_proj.weight": tensor[expert]
        for name, tensor in {"gate": GATE, "up": UP, "down": DOWN}.items()
        for expert in range(2)
    }
    for expected in (fused, separate):
        result = renamed(state, model_names=expected, model_type="qwen3_moe")
        assert_same_tensors(values(result), expected)
        assert not codes(result, "warning")
    assert "untested-family" in codes(renamed(state, model_names=fused, model_type="unheard_of"), "warning")


def test_prime_rls_routing_bias_and_shared_expert_are_weights_where_the_model_has_them():
    bias = f"{MLP}.gate.e_score_correction_bias"
    state = {f"{MLP}.experts.w1": GATE, f"{MLP}.expert_bias": numbered(2), f"{MLP}.shared_expert.w3": UP[0]}
    expected = {bias: numbered(2), f"{MLP}.shared_experts.up_proj.weight": UP[0]}
    assert_same_tensors(values(renamed(state, model_names=[bias], model_type="glm4_moe")), expected, allow_extra=True)


def test_prime_rls_shared_expert_of_qwen3_5_moves_into_the_mlp():
    own = {"shared_expert.w1": GATE[0], "shared_expert.w3": UP[0], "shared_expert_gate": numbered(1, 8)}
    state = {f"{MLP}.experts.w1": GATE} | {f"model.layers.0.{name}.weight": tensor for name, tensor in own.items()}
    names = ("shared_expert.gate_proj", "shared_expert.up_proj", "shared_expert_gate")
    expected = {f"{MLP}.{name}.weight": tensor for name, tensor in zip(names, own.values())}
    result = renamed(state, model_type="qwen3_5_moe_text")
    assert_same_tensors(values(result), expected, allow_extra=True)
    assert not codes(result, "warning")


def test_olmo_cores_square_experts_are_refused_since_their_shape_hides_their_layout():
    state = {"blocks.0.attention.w_out": numbered(8, 8), "blocks.0.feed_forward_moe.experts.mlp.w1": numbered(16, 8)}
    with pytest.raises(ModelError, match=r"experts\.mlp\.w1"):
        renamed(state, model_type="flex_olmo", num_experts=2)


def test_lora_on_stacked_experts_is_refused():
    state = TITAN | {"layers.0.feed_forward.routed_experts.w2.lora_a.weight": numbered(2, 2, 3)}
    with pytest.raises(ModelError, match=r"w2\.lora_a"):
        renamed(state, model_type="qwen3_moe")
