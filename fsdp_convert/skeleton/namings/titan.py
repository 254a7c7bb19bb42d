"""torchtitan's own names and tensor layouts for Llama and Qwen3, turned into those of a saved model."""

import re
from collections.abc import Iterable
from typing import Any

from fsdp_convert.errors import ModelError
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.views import narrow, reshape, select, transpose

_KNOWN = ("llama", "mistral", "qwen3", "qwen3_moe")
_INTERLEAVED_ROPE = ("llama", "mistral")
_OUTER = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head", "lm_head": "lm_head"}
_IN_LAYER = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.router.gate": "mlp.gate",
    "moe.router.gate": "mlp.gate",
}
_EXPERTS = re.compile(r"(?:moe|feed_forward)\.(?:routed_)?experts\.(w13|w1|w2|w3)(?:_[A-Z]+)?")
# Buffers that balance the experts' load in training. They are kept beside the model, which has no place for them.
_BALANCING = re.compile(r"(?:moe|feed_forward)\.(?:router\.)?(?:expert_bias|tokens_per_expert)(?:_E)?")


def titan_prefixes(names: Iterable[str], config: Any) -> list[str]:
    ends = (re.fullmatch(r"(.*?)layers\.0\.attention\.wo\.weight", name) for name in names)
    return [match[1] for match in ends if match] if config.model_type in _KNOWN else []


def from_titan(tensors: dict[str, Lazy], prefixes: list[str], config: Any) -> dict[str, Lazy]:
    result = {}
    for key, tensor in tensors.items():
        prefix = max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default=None)
        if prefix is None:
            result[key] = tensor
            continue
        try:
            parts = _renamed(key.removeprefix(prefix), tensor, config)
        except (ValueError, ZeroDivisionError) as error:
            raise ModelError(
                f"{key} {list(tensor.shape)} does not fit the base's {config.num_attention_heads} heads and "
                f"{config.num_key_value_heads} key-value heads. Pass the matching model as --base."
            ) from error
        result |= {prefix + name: part for name, part in parts.items()}
    return result


def _renamed(key: str, tensor: Lazy, config: Any) -> dict[str, Lazy]:
    name = key.removesuffix(".weight")
    if name in _OUTER:
        return {f"{_OUTER[name]}.weight": tensor}
    if not (layer := re.fullmatch(r"layers\.(\d+)\.(.+)", name)) or _BALANCING.fullmatch(layer[2]):
        return {key: tensor}
    parts = _layer_tensor(layer[2].replace("qkv_linear.", ""), tensor, config)
    # An unknown tensor of a layer changes what it computes: inside the model, it is refused and not set aside.
    return {f"model.layers.{layer[1]}.{part}.weight": value for part, value in parts.items()} or {
        f"model.{key}": tensor
    }


def _layer_tensor(name: str, tensor: Lazy, config: Any) -> dict[str, Lazy]:
    if experts := _EXPERTS.fullmatch(name):
        pieces = _split_gate_up(tensor) if experts[1] == "w13" else {f"feed_forward.{experts[1]}": tensor}
        return {
            _IN_LAYER[piece].replace("mlp.", f"mlp.experts.{expert}."): select(stacked, 0, expert)
            for piece, stacked in pieces.items()
            for expert in range(stacked.shape[0])
        }
    if name == "attention.wqkv":
        pieces = _split_qkv(tensor, config)
    else:
        pieces = _split_gate_up(tensor) if name == "feed_forward.w13" else {name: tensor}
    if config.model_type in _INTERLEAVED_ROPE:
        heads = {"attention.wq": config.num_attention_heads, "attention.wk": config.num_key_value_heads}
        pieces = {key: _deinterleave(value, heads[key]) if key in heads else value for key, value in pieces.items()}
    return {_IN_LAYER[key]: value for key, value in pieces.items() if key in _IN_LAYER}


def _split_gate_up(tensor: Lazy) -> dict[str, Lazy]:
    """`[..., 2, rows, columns]`, gate first."""
    dim = len(tensor.shape) - 3
    if dim < 0 or tensor.shape[dim] != 2:
        raise ValueError("not a pair of matrices")
    return {"feed_forward.w1": select(tensor, dim, 0), "feed_forward.w3": select(tensor, dim, 1)}


def _split_qkv(tensor: Lazy, config: Any) -> dict[str, Lazy]:
    """Each key-value head's block holds its query heads, then its key, then its value."""
    groups, width = config.num_key_value_heads, tensor.shape[-1]
    queries = config.num_attention_heads // groups
    blocks = reshape(tensor, (groups, queries + 2, tensor.numel // (groups * (queries + 2) * width), width))
    parts = {
        "wq": narrow(blocks, 1, 0, queries),
        "wk": select(blocks, 1, queries),
        "wv": select(blocks, 1, queries + 1),
    }
    return {f"attention.{name}": reshape(part, (part.numel // width, width)) for name, part in parts.items()}


def _deinterleave(tensor: Lazy, heads: int) -> Lazy:
    """From RoPE's pairs side by side to each head's two halves."""
    rows, width = tensor.shape
    return reshape(transpose(reshape(tensor, (heads, rows // heads // 2, 2, width)), 1, 2), (rows, width))
