"""Megatron's settings against the config. They change what a model computes, and no name or shape shows them."""

import math
from collections.abc import Collection
from typing import Any

from fsdp_convert.checkpoint.trainers import MEGATRON
from fsdp_convert.errors import ModelError
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.key_mappings.reading import built_in
from fsdp_convert.skeleton.key_mappings.transforms import setting
from fsdp_convert.skeleton.skeleton import Skeleton

# How Llama and Qwen compute, whatever their config says. None stands for a setting that must not be set.
_FIXED = {
    "normalization": "RMSNorm",
    "swiglu": True,
    "squared_relu": False,
    "glu_linear_offset": 0,
    "activation_func_clamp_value": None,
    "activation_func_tanh_clamp_scale": None,
    "apply_residual_connection_post_layernorm": False,
    "rotary_percent": 1,
    "no_rope_freq": None,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "attn_logit_softcapping": None,
    "qk_l2_norm": False,
    "use_mup": False,
}
_FIXED_IN_ROUTER = {
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1,
    "moe_router_group_topk": None,
    "moe_apply_probs_on_input": False,
}


def _implied(config: Any, run: dict[str, Any]) -> dict[str, Any]:
    """The settings under which Megatron computes what transformers does with this config."""
    rope = setting(config, "rope_parameters") or setting(config, "rope_scaling") or {}
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    implied = _FIXED | {
        "num_attention_heads": setting(config, "num_attention_heads"),
        "layernorm_epsilon": setting(config, "rms_norm_eps"),
        "rotary_base": rope.get("rope_theta") or setting(config, "rope_theta"),
        "rotary_seq_len_interpolation_factor": factor if kind == "linear" else 1,
        "use_rope_scaling": kind == "llama3",
    }
    if kind == "llama3":
        implied["rope_scaling_factor"] = factor
    if (kind, run.get("position_embedding_type")) != ("yarn", "yarn"):  # YaRN is often turned on only after training
        implied["position_embedding_type"] = "rope"
    if not setting(config, "sliding_window"):
        implied["window_size"] = None
    if not setting(config, "tie_word_embeddings"):
        implied |= {"untie_embeddings_and_output_weights": True, "share_embeddings_and_output_weights": False}
    if chosen := setting(config, "num_experts_per_tok"):
        # A softmax over the chosen experts equals one over all of them that is then normalised.
        is_before = not setting(config, "norm_topk_prob")
        implied |= _FIXED_IN_ROUTER | {"moe_router_topk": chosen, "moe_router_pre_softmax": is_before}
    return implied


def _agree(first: object, second: object) -> bool:
    """Some configs hold an epsilon that has passed through float32."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return first == second


def check_settings(skeleton: Skeleton, skip: Collection[str]) -> list[Check]:
    """A difference is not corrected, since programs that are built on Megatron leave unused defaults in `args`."""
    checkpoint, config = skeleton.checkpoint, skeleton.architecture.text_settings
    if checkpoint.trainer is not MEGATRON or skeleton.is_raw or "settings" in skip:
        return []
    implied = _implied(config, run := checkpoint.settings)
    if run.get("moe_mlp_glu_interleave_size"):
        raise ModelError(
            f"The run in {checkpoint.place} has moe_mlp_glu_interleave_size. Before 0.21, Megatron saved such experts "
            "with their gate and up rows interleaved, which is not undone here, and a step does not name its "
            "release. If 0.21 or later wrote it, pass --skip-check settings."
        )
    if not (compared := [name for name in implied if name in run]):
        return [Check("settings", "not applicable", "the step records none, so the base's config is taken on trust")]
    differing = [
        f"{name} is {run[name]} in the run, and {implied[name]} by the config"
        for name in compared
        if not _agree(run[name], implied[name])
    ]
    if not differing:
        return [Check("settings", "passed", "Megatron's settings agree with the config")]
    model_type = setting(config, "model_type")
    if not any(model_type in family.model_types for family in built_in("megatron").families):
        text = f"how {model_type} computes is not known here, and read as Llama's, {'; '.join(differing)}"
        skeleton.notes.add("assumption", "settings-unchecked", text)
        return []
    raise ModelError(
        f"Megatron's settings in {checkpoint.place} describe another model than the config of {skeleton.base.name} "
        "does. Pass as --base a folder whose config.json has the run's values. If training did not use these "
        "settings, pass --skip-check settings." + "".join(f"\n- {line}" for line in differing)
    )
