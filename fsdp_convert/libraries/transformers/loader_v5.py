"""The loader of transformers 5. Names on disk and in memory are mapped by tracing its own conversion tables."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.initialization import no_init_weights

from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.state import LoadResult, Ties, alias_groups, shapes_of
from fsdp_convert.messages import cause, some
from fsdp_convert.tensors import views
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.proxy import Proxy, as_lazy, trace

DTYPE_KEYWORD = "dtype"


def parse_config(config_class: Any, document: Json) -> Any:
    return config_class.from_dict(copy.deepcopy(document))


def ignored_fields(settings: Any, document: Json) -> list[str]:
    """None, since this version reads the configs of all earlier ones."""
    return []


def build(model_class: Any, config: Any, dtype: torch.dtype, runnable: bool) -> Any:
    with no_init_weights(), init_empty_weights(not runnable):
        return model_class._from_config(config, dtype=dtype)


def declared_ties(model: Any) -> Ties:
    return alias_groups(model, getattr(model, "all_tied_weights_keys", None))


class Renamer:
    def __init__(self, model: Any) -> None:
        self.transforms = get_model_conversion_mapping(model)
        self.renamings = [item for item in self.transforms if isinstance(item, loading.WeightRenaming)]
        self.converters = [item for item in self.transforms if isinstance(item, loading.WeightConverter)]
        self.prefix, self.expected = model.base_model_prefix, shapes_of(model)

    def __call__(self, key: str) -> tuple[str, str | None]:
        """The name in memory, and the pattern of the converter that must run, if any."""
        name, pattern = loading.rename_source_key(key, self.renamings, self.converters, self.prefix, self.expected)
        return (key, None) if name not in self.expected and key in self.expected else (name, pattern)

    def spelling_free(self, key: str) -> str:
        """Equal for all the ways to spell one tensor on disk."""
        for renaming in self.renamings:
            key, _ = renaming.rename_source_key(key)
        return key.removeprefix(f"{self.prefix}.")

    def used_by(self, keys: Iterable[str]) -> list[Any]:
        """The transforms that match some of these keys, which must all have been renamed already."""
        if hasattr(loading.WeightTransform, "was_used"):  # since 5.6
            return [item for item in self.transforms if item.was_used()]
        used = set()
        for key in keys:
            for item in (*self.renamings, *self.converters):
                key, pattern = item.rename_source_key(key)
                if pattern is not None:
                    used.add(id(item))
        return [item for item in self.transforms if id(item) in used]


def load_as_saved(model: Any, tensors: dict[str, Lazy]) -> LoadResult:
    """Place tensors as `from_pretrained` does."""
    rename, loaded = Renamer(model), LoadResult(stored_shapes={key: tensor.shape for key, tensor in tensors.items()})
    by_pattern = {pattern: item for item in rename.converters for pattern in item.source_patterns}
    groups: dict[str, tuple[Any, list[str]]] = {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = rename(key)
        if name not in rename.expected or name in loaded.tensors:
            loaded.unmatched[key] = tensors[key]
        elif pattern is None:
            loaded.tensors[name], loaded.renamed_from[name] = tensors[key], key
        else:
            if name not in groups:
                groups[name] = (copy.deepcopy(by_pattern[pattern]), [])
            groups[name][0].add_tensor(name, key, pattern, Proxy(tensors[key]))
            groups[name][1].append(key)
    for first, (converter, keys) in groups.items():
        try:
            with torch.no_grad():
                results = converter.convert(first, model=model, config=model.config)
        except Exception as error:  # not raised, since the caller may only be trying this class
            loaded.failures.append(f"{some(keys, 2)} into {first} ({cause(error)})")
            loaded.unmatched |= {key: tensors[key] for key in keys}
            continue
        results = results[0] if isinstance(results, tuple) else results  # 5.0 returns its errors too
        for name, result in results.items():
            loaded.tensors[name] = as_lazy(result[0] if isinstance(result, list) else result)
            loaded.converted_from[name] = keys
    loaded.transforms = rename.used_by(tensors)
    return loaded


def _revert(model: Any, tensors: dict[str, Lazy], transforms: list[Any] | None) -> dict[str, Lazy]:
    stand_in = copy.copy(model)
    stand_in._weight_conversions = transforms  # where `from_pretrained` leaves them for `save_pretrained`
    try:
        return trace(lambda state: loading.revert_weight_conversion(stand_in, state), tensors)
    except Exception as error:
        raise ModelError(
            f"transformers cannot turn {some(tensors, 2)} into their form on disk ({cause(error)}). "
            "Use --raw to keep the checkpoint's own names."
        ) from error


def _oriented(tensor: Lazy, stored: tuple[int, ...] | None) -> Lazy:
    """transformers loads some fused experts either way round, and so does not turn them back when it saves."""
    if len(tensor.shape) == 3 and tensor.shape != stored and (turned := views.transpose(tensor, 1, 2)).shape == stored:
        return turned
    return tensor


def name_for_disk(model: Any, tensors: dict[str, Lazy], base: LoadResult, has_other_head: bool) -> dict[str, Lazy]:
    """Name tensors as the base's files do, and as `save_pretrained` would where those do not tell."""
    if not base.tensors:
        return _revert(model, tensors, None)
    if has_other_head:
        return _revert(model, tensors, base.transforms)
    named = {base.renamed_from[name]: tensor for name, tensor in tensors.items() if name in base.renamed_from}
    rest = {name: tensor for name, tensor in tensors.items() if name not in base.renamed_from}
    rename = Renamer(model)
    spellings = {rename.spelling_free(key): key for keys in base.converted_from.values() for key in keys}
    for key, tensor in _revert(model, rest, base.transforms).items():
        name = spellings.get(rename.spelling_free(key), key)
        named[name] = _oriented(tensor, base.stored_shapes.get(name))
    return named


def default_disk_names(model: Any) -> set[str]:
    try:
        return set(loading.revert_weight_conversion(model, model.state_dict()))
    except Exception:
        return set()  # they only help to find a prefix
