"""Reading, under transformers 4, a config that transformers 5 saved.

Version 4 keeps a field that it does not know as an idle attribute, and computes with its own default.
"""

import copy
from typing import Any

from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.differences import differences
from fsdp_convert.libraries.releases import release_of

# Each value of `rope_parameters`, and the fields in which one model or another kept it before.
_ROPE_FIELDS = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "global_rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
_SLIDING_THETA_FIELDS = ("rope_local_base_freq", "local_rope_theta")


def _rope_fields(rope: Json) -> Json:
    """`rope_parameters` under every older name. Models with two kinds of layer have an entry for each."""
    sliding, rope = rope.get("sliding_attention") or {}, rope.get("full_attention") or rope
    fields = {name: rope[key] for key, names in _ROPE_FIELDS.items() if key in rope for name in names}
    fields |= {name: sliding["rope_theta"] for name in _SLIDING_THETA_FIELDS if "rope_theta" in sliding}
    scaling = {key: value for key, value in rope.items() if key not in _ROPE_FIELDS}
    return fields | {"rope_scaling": None if scaling in ({}, {"rope_type": "default"}) else scaling}


def _respelled(document: Json, parsed: Any) -> Json:
    """`parsed` shows which of the older fields this kind of config has."""
    result = dict(document)
    if isinstance(rope := result.pop("rope_parameters", None), dict):
        result |= {name: value for name, value in _rope_fields(rope).items() if hasattr(parsed, name)}
    if "scale_decoder_outputs" in result:  # T5 scaled its logits if, and only if, its head was tied
        result["tie_word_embeddings"] = result.pop("scale_decoder_outputs")
    parts = (key for key in parsed.sub_configs if isinstance(document.get(key), dict) and hasattr(parsed, key))
    return result | {key: _respelled(document[key], getattr(parsed, key)) for key in parts}


def parse_config(config_class: Any, document: Json) -> Any:
    """The config with the meaning that it had for the release that saved it."""
    parsed = config_class.from_dict(copy.deepcopy(document))
    if release_of(document.get("transformers_version"))[:1] == (4,):
        return parsed
    return config_class.from_dict(copy.deepcopy(_respelled(document, parsed)))


def ignored_fields(settings: Any, document: Json) -> list[str]:
    """The fields to which `from_pretrained` would give other values than `settings` has."""
    loaded = type(settings).from_dict(copy.deepcopy(document))
    return [".".join(path) for path, _, _ in differences(loaded.to_dict(), settings.to_dict())]
