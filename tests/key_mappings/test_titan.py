"""torchtitan's names and tensor layouts, of each generation, against the model that they were made from."""

import pytest
import torch
import transformers as tf

import fsdp_convert
from fsdp_convert.errors import ModelError
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.synthetic import write_dcp

HEADS, GROUPS, HEAD_SIZE, EXPERTS = 6, 2, 8, 3
SIZES = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "head_dim": HEAD_SIZE}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES | {"hidden_size": 24})),
    "qwen3": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**SIZES, tie_word_embeddings=True)),
    "qwen3_moe": lambda: tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(**SIZES, num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=8)
    ),
}


def _paired(weight: torch.Tensor) -> torch.Tensor:
    """transformers rotates row i of a head with row i + half. torchtitan's Llama rotates neighbours."""
    half = HEAD_SIZE // 2
    within = [row for i in range(half) for row in (i, i + half)]
    return weight[[head + row for head in range(0, len(weight), HEAD_SIZE) for row in within]]


def _attention(attention: torch.nn.Module, fused: bool) -> dict[str, torch.Tensor]:
    q, k, v = attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight
    state = {"wo.weight": attention.o_proj.weight}
    if hasattr(attention, "q_norm"):
        state |= {"q_norm.weight": attention.q_norm.weight, "k_norm.weight": attention.k_norm.weight}
    else:
        q, k = _paired(q), _paired(k)
    if not fused:
        return state | {"wq.weight": q, "wk.weight": k, "wv.weight": v}
    by_group = zip(q.chunk(GROUPS), k.chunk(GROUPS), v.chunk(GROUPS))
    return state | {"qkv_linear.wqkv.weight": torch.cat([part for group in by_group for part in group])}


def _feed_forward(mlp: torch.nn.Module, fused: bool) -> dict[str, torch.Tensor]:
    if not hasattr(mlp, "experts"):
        gate, up = mlp.gate_proj.weight, mlp.up_proj.weight
        inputs = {"w13": torch.stack([gate, up])} if fused else {"w1": gate, "w3": up}
        return {f"feed_forward.{name}.weight": value for name, value in (inputs | {"w2": mlp.down_proj.weight}).items()}
    (gate, up), down = mlp.experts.gate_up_proj.chunk(2, dim=1), mlp.experts.down_proj
    if not fused:
        return {
            "moe.experts.w1": gate,
            "moe.experts.w3": up,
            "moe.experts.w2": down,
            "moe.router.gate.weight": mlp.gate.weight,
        }
    parts = {
        "routed_experts.w13": torch.stack([gate, up], 1),
        "routed_experts.w2": down,
        "router.gate": mlp.gate.weight,
    }
    return {f"feed_forward.{name}.weight": value for name, value in parts.items()}


def as_titan(model: tf.PreTrainedModel, fused: bool) -> dict[str, torch.Tensor]:
    state = {"tok_embeddings.weight": model.model.embed_tokens.weight, "norm.weight": model.model.norm.weight}
    state["lm_head.weight" if fused else "output.weight"] = model.lm_head.weight
    for index, layer in enumerate(model.model.layers):
        own = {f"attention.{name}": value for name, value in _attention(layer.self_attn, fused).items()}
        own["attention_norm.weight"] = layer.input_layernorm.weight
        own["ffn_norm.weight"] = layer.post_attention_layernorm.weight
        state |= {f"layers.{index}.{name}": value for name, value in (own | _feed_forward(layer.mlp, fused)).items()}
    return state


def convert(kind: str, fused: bool, tmp_path, **more: torch.Tensor):
    model = models.randomized(MODELS[kind]())
    model.save_pretrained(tmp_path / "base")
    models.randomized(model, seed=1).save_pretrained(tmp_path / "truth")
    state = as_titan(model, fused) | more
    # The first versions nested the weights under `model`.
    write_dcp((state if fused else {"model": state}) | {"train_state": {"step": torch.tensor(3)}}, tmp_path / "step-3")
    return fsdp_convert.convert(tmp_path / "step-3", base=tmp_path / "base", output=tmp_path / "out", verify="tensors")


@pytest.mark.parametrize("fused", [False, True], ids=["separate", "fused"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_model_is_recovered_exactly(tmp_path, kind, fused):
    report = convert(kind, fused, tmp_path)
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), tensors_on_disk(tmp_path / "truth"))
    assert not codes(report, "warning")


def test_a_balancing_bias_is_set_aside_with_a_warning(tmp_path):
    report = convert("qwen3_moe", False, tmp_path, **{"layers.0.moe.expert_bias": torch.ones(EXPERTS)})
    assert "routing-bias-skipped" in [note.code for note in report.notes]
    assert "model.layers.0.moe.expert_bias" in report.unused


def test_an_unknown_tensor_of_a_layer_is_refused(tmp_path):
    with pytest.raises(ModelError, match="sinks"):
        convert("llama", True, tmp_path, **{"layers.0.attention.sinks": torch.ones(HEADS)})


def test_a_counter_inside_a_layer_is_named_as_unused(tmp_path):
    report = convert("qwen3_moe", False, tmp_path, **{"layers.0.moe.tokens_per_expert": torch.ones(EXPERTS)})
    assert "model.layers.0.moe.tokens_per_expert" in report.unused


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_moving_average_is_a_model_that_select_takes(tmp_path, kind):
    average = models.randomized(MODELS[kind](), seed=2)
    average.save_pretrained(tmp_path / "average")
    slots = {f"ema.state.{name}.ema_params.decay_0p999": value for name, value in as_titan(average, True).items()}
    assert "other-models" in codes(convert(kind, True, tmp_path, **slots))
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), tensors_on_disk(tmp_path / "truth"))
    fsdp_convert.convert(
        tmp_path / "step-3", base=tmp_path / "base", select="ema", output=tmp_path / "ema", verify="tensors"
    )
    assert_same_tensors(tensors_on_disk(tmp_path / "ema"), tensors_on_disk(tmp_path / "average"))


def test_of_several_moving_averages_one_must_be_chosen(tmp_path):
    averages = {"decay_0p9": 2, "half_life_0p05": 3}
    slots = {}
    for label, seed in averages.items():
        (average := models.randomized(MODELS["qwen3"](), seed=seed)).save_pretrained(tmp_path / label)
        own = {name: value for name, value in as_titan(average, True).items() if name != "lm_head.weight"}  # tied
        slots |= {f"ema.state.{name}.ema_params.{label}": value for name, value in own.items()}
    convert("qwen3", True, tmp_path, **slots)
    given = {"base": tmp_path / "base", "output": tmp_path / "ema", "verify": "tensors"}
    with pytest.raises(fsdp_convert.ConversionError, match="half_life_0p05"):
        fsdp_convert.convert(tmp_path / "step-3", select="ema", **given)
    fsdp_convert.convert(tmp_path / "step-3", select="ema.half_life_0p05", **given)
    assert_same_tensors(tensors_on_disk(tmp_path / "ema"), tensors_on_disk(tmp_path / "half_life_0p05"))
