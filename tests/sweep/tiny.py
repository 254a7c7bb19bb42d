"""A tiny random model of any class, from its default config with the sizes shrunk by name."""

import re
from contextlib import suppress
from typing import Any

import torch
import transformers as tf
from transformers.models.auto import modeling_auto

VOCAB_SIZE = 131
_MOST_PARAMETERS = 100_000_000

# The first pattern that matches a field's whole name gives its largest value.
_SIZES = {
    r".*(vocab|vocabulary)_size.*": VOCAB_SIZE,
    r".*(shared_layers|nextn_predict_layers|mtp_layers)": 0,
    r"first_k_dense_replace|num_dense_layers|n_group|n_groups|topk_group|mamba_n_groups|.*shared_experts": 1,
    r"index_topk": 16,
    r"mamba_d_ssm": 64,
    r".*(experts_per_tok(en)?|top_?k|moe_k|selected_experts)": 2,
    r".*experts": 4,
    r"mamba_(n|num)_heads": 4,
    r".*heads|n_head|.*num_query_groups": 2,
    r"qk_(rope|nope)_head_dim": 8,
    r".*(head_dim|head_size|d_head|d_kv|kv_channels|_rank|d_state|state_size|chunk_size)|rotary_dim": 16,
    r".*(intermediate|ffn|inner|mlp|d_ff|dff|feed_?forward).*": 64,
    r".*(hidden_size|hidden_dim|_dim|d_model|n_embd|embedding_size|width|d_embed|hidden_size_\w+)|dim": 32,
    r".*(max_position_embeddings|n_positions|max_seq_len)": 256,
}
_UNSET = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}
# What the defaults lack, or tie to other sizes in a way of their own.
_BY_TYPE = {
    "aria": {"projector_patch_to_query_dict": None},
    "chameleon": {"vocabulary_map": {"<image>": 100}},
    "emu3": {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
}
_DEPTH = re.compile(r".*layers?|depth|num_blocks")


def class_names() -> list[str]:
    tables = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return sorted({name for table in tables for name in table.values()})


def _shrunk(config: dict[str, Any], depth: int | None) -> dict[str, Any]:
    result, layers = {}, config.get("num_hidden_layers")
    for key, value in config.items():
        if (key, value) == ("top_k", 50):  # transformers 4 keeps this generation default in every config
            continue
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if key == "per_layer_config" and value and depth:
            value = {index: _shrunk(fields, depth) for index, fields in value.items() if int(index) < depth}
        elif isinstance(value, dict) and key not in ("id2label", "label2id"):
            value = _shrunk(value, depth)
        elif isinstance(value, list) and depth and len(value) == layers:
            value = [*value[: depth - 1], next((item for item in value if item != value[0]), value[0])]
        elif value is None:
            value = _UNSET.get(key)
        elif key == "mrope_section":
            value = [4, 2, 2]
        elif type(value) is not int:
            pass
        elif re.search(r"token_(id|index)$|^pad_index$", key):
            value = value if value < VOCAB_SIZE else VOCAB_SIZE - 1 - value % 29
        elif size is not None:
            value = min(value, size)
        elif depth and _DEPTH.fullmatch(key):
            value = min(value, depth)
        result[key] = value
    return result | _BY_TYPE.get(config.get("model_type"), {})


def tiny_model(name: str) -> tf.PreTrainedModel:
    """Some configs tie other fields to their depth, so deeper ones are tried in turn."""
    torch.manual_seed(0)
    model_class = getattr(tf, name)
    defaults, failure = model_class.config_class().to_dict(), None
    for depth in (2, 4, None):
        try:
            config = model_class.config_class.from_dict(_shrunk(defaults, depth))
            with torch.device("meta"):
                size = model_class._from_config(config).num_parameters()
            if size > _MOST_PARAMETERS:
                raise MemoryError(f"{size:,} parameters remain after shrinking")
            return model_class._from_config(config, dtype=torch.float32).eval()
        except Exception as error:
            failure = failure or error
    raise failure


def logits_of(model: tf.PreTrainedModel) -> torch.Tensor | None:
    """None where the shrunk model does not run on text alone."""
    ids = torch.arange(5, 13)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    torch.manual_seed(0)
    with suppress(Exception), torch.no_grad():
        logits = model(**inputs, use_cache=False).logits
        return logits if logits.isfinite().all() else None
    return None
