"""The loader of transformers 4, which renames some tensors and never rearranges their values.

It offers the same functions as `loader_v5`.
"""

import copy
import re
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import modeling_utils

from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.differences import differences
from fsdp_convert.libraries.releases import installed, release_of
from fsdp_convert.libraries.state import LoadResult, Ties, alias_groups, shapes_of
from fsdp_convert.tensors.lazy import Lazy

DTYPE_KEYWORD = "dtype" if installed("transformers") >= (4, 56) else "torch_dtype"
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
    """The config with the meaning that it had for the release that saved it.

    Version 4 keeps a field of version 5 as an unused attribute, and would compute with its own default.
    """
    parsed = config_class.from_dict(copy.deepcopy(document))
    if release_of(document.get("transformers_version"))[:1] == (4,):
        return parsed
    return config_class.from_dict(copy.deepcopy(_respelled(document, parsed)))


def ignored_fields(settings: Any, document: Json) -> list[str]:
    """The fields to which `from_pretrained` would give other values than `settings` has."""
    loaded = type(settings).from_dict(copy.deepcopy(document))
    return [".".join(path) for path, _, _ in differences(loaded.to_dict(), settings.to_dict())]


def build(model_class: Any, config: Any, dtype: torch.dtype, runnable: bool) -> Any:
    for part in filter(None, (config, *(getattr(config, key, None) for key in config.sub_configs))):
        setattr(part, DTYPE_KEYWORD, dtype)
    with modeling_utils.no_init_weights(), init_empty_weights(not runnable):
        model = model_class._from_config(config, **{DTYPE_KEYWORD: dtype})
    model.tie_weights()  # outside `init_empty_weights`, which copies each parameter that is assigned
    return model


def declared_ties(model: Any) -> Ties:
    """`save_pretrained` leaves out the names that the class lists, so those come last in their groups."""
    patterns = model._tied_weights_keys or ()
    groups = alias_groups(model)
    return [sorted(group, key=lambda name: any(re.search(alias, name) for alias in patterns)) for group in groups]


def _moves(model: Any) -> dict[str, str]:
    """The prefixes of vision-language models that 4.52 changed in memory, each as a pattern and its replacement."""
    families = getattr(modeling_utils, "VLMS", ())
    is_listed = any(family in parent.__name__.lower() for parent in type(model).__mro__ for family in families)
    return dict(model._checkpoint_conversion_mapping) if is_listed else {}


def _move(key: str, moves: dict[str, str]) -> str:
    return next((re.sub(old, new, key) for old, new in moves.items() if re.search(old, key)), key)


class Renamer:
    def __init__(self, model: Any) -> None:
        self.model, self.moves, self.expected = model, _moves(model), shapes_of(model)

    def __call__(self, key: str) -> tuple[str, None]:
        """The name in memory. No converter ever has to run."""
        name, prefix = _move(self.model._fix_state_dict_key_on_load(key)[0], self.moves), self.model.base_model_prefix
        spellings = (name, name.removeprefix(f"{prefix}."), f"{prefix}.{name}", key)
        return next((spelling for spelling in spellings if spelling in self.expected), name), None


def load_as_saved(model: Any, tensors: dict[str, Lazy]) -> LoadResult:
    """Place tensors as `from_pretrained` does."""
    rename, loaded = Renamer(model), LoadResult(stored_shapes={key: tensor.shape for key, tensor in tensors.items()})
    for key, tensor in tensors.items():
        name, _ = rename(key)
        if name in rename.expected and name not in loaded.tensors:
            loaded.tensors[name], loaded.renamed_from[name] = tensor, key
        else:
            loaded.unmatched[key] = tensor
    return loaded


def _saved_names(model: Any) -> dict[str, str]:
    """The name that `save_pretrained` gives each tensor."""
    back = {new: re.sub(r"^\^|\(.*\)", "", old) for old, new in _moves(model).items()}
    return {name: model._fix_state_dict_key_on_save(_move(name, back))[0] for name in shapes_of(model)}


def name_for_disk(model: Any, tensors: dict[str, Lazy], base: LoadResult, has_other_head: bool) -> dict[str, Lazy]:
    """Name tensors as the base's files do, and as `save_pretrained` would where those do not tell."""
    names = {} if base.tensors and base.is_direct else _saved_names(model)
    if not has_other_head:
        names |= base.renamed_from
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def default_disk_names(model: Any) -> set[str]:
    return set(_saved_names(model).values())
