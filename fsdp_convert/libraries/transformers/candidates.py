"""The transformers classes that a checkpoint of some base could have been trained as."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from fsdp_convert.checkpoint.base import Base, named_class, saved_adapter_config
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.quantisation import unquantised
from fsdp_convert.errors import ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.building import building
from fsdp_convert.libraries.releases import Release, installed, needs_newer
from fsdp_convert.libraries.transformers.architecture import AUTO_TABLES, TransformersModel
from fsdp_convert.libraries.transformers.config import adopt_own_config
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes

_LIKELIEST = ("CausalLM", "ConditionalGeneration", "SequenceClassification", "MaskedLM", "TokenClassification")
_TASK_ENDINGS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


class _Change(NamedTuple):
    """A change to the names of models' tensors, which older releases cannot undo."""

    since: Release
    what: str
    before: str  # a pattern that the model's names matched until then
    after: str  # one that they match now


_CHANGES = (
    _Change(
        (4, 52),
        "a vision-language model's parts under `model`",
        r"^(language_model|visual)\.",
        r"(^|\.)model\.language_model\.(layers|embed_tokens)\.",
    ),
    _Change(
        (5, 0),
        "each layer's experts fused into one tensor",
        r"\.experts\.0\.",
        r"\.experts\.(gate_up_proj$|(base_layer\.)*lora_A\.)",
    ),
    _Change(
        (5, 6),
        "a vision tower without its `vision_model` level",
        r"vision_tower\.vision_model\.",
        r"vision_tower\.(embeddings|encoder)\.",
    ),
)


def offer(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[TransformersModel]:
    """The classes that a flag or a file names come first, then the others of the model type, then its parts'.

    If a class could not be offered, its error is raised at the end.
    """
    revision = base.hub.commit if base.hub else None
    start, own = TransformersModel(base.plain_config, "", base.origin, options.trust_remote_code, revision=revision), {}
    if (folder := checkpoint.sidecars.config_folder()) and not base.is_own_config:
        own = unquantised(read_json(folder / "config.json"))
        start = adopt_own_config(start, own, notes)
    family, ending = _family(start), _task_ending(saved_adapter_config(checkpoint, options))
    named = [name for name in family if ending and name.endswith(ending)]
    named += [name for config in (own, base.config) if (name := named_class(config))]
    if options.model_class:
        named = family = [options.model_class]
    if not named and not family:
        raise ModelError(f"transformers has no class for the model type of {base.name}. Pass --model-class.")
    parts = () if options.model_class else _part_classes(start, [*named, *family][0])
    tried, failures = set(), []
    for name in (name for name in itertools.chain(named, family, parts) if name not in tried):
        tried.add(name)
        try:
            candidate = _with_class(start, name, base.config)
        except ModelError as error:
            failures.append(error)
            continue
        if len(tried) == len(failures) + 1:  # the first that is offered
            _check_installed_release(candidate, checkpoint, base, notes)
        yield replace(candidate, is_named=name in named)
    if failures:
        raise failures[0]


def _task_ending(adapter_config: Json) -> str | None:
    """The ending of the class name that an adapter's config implies."""
    named = (adapter_config.get("auto_mapping") or {}).get("base_model_class")
    return _TASK_ENDINGS.get(str(adapter_config.get("task_type"))) or (named.removeprefix("FSDP") if named else None)


def _family(start: TransformersModel) -> list[str]:
    """The classes that can be built from this kind of config, the likeliest first."""
    is_decoder = getattr(start.settings, "is_decoder", False)
    names = list(start.remote_classes) or _built_in_classes(start.config.get("model_type"), is_decoder)
    rank = {end: place for place, end in enumerate(_LIKELIEST)}
    return sorted(dict.fromkeys(names), key=lambda name: rank.get(name.rpartition("For")[2], len(rank)))


def _built_in_classes(kind: str | None, is_decoder: bool) -> list[str]:
    names: list[str] = []
    for table in AUTO_TABLES:
        found = table.get(kind, ())
        names += [found] if isinstance(found, str) else found
    if any(name.endswith("ForMaskedLM") for name in names) and not is_decoder:
        # An encoder's causal class has the tensors of its masked one, and only the config tells them apart.
        return [name for name in names if name != modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)]
    return names


def _part_classes(start: TransformersModel, whole: str) -> Iterator[str]:
    """The classes of a composite model's parts, each of which can be trained alone."""
    parts = [part for key in start.settings.sub_configs if (part := getattr(start.settings, key, None))]
    if parts:
        kinds = tuple(type(part) for part in parts)
        children = replace(start, class_name=whole).module.children()
        names = (type(child).__name__ for child in children if isinstance(getattr(child, "config", None), kinds))
        yield from (name for name in names if hasattr(transformers, name))
        yield from (name for part in parts for name in _built_in_classes(part.model_type, False))


def _with_class(start: TransformersModel, name: str, base_config: Json) -> TransformersModel:
    """The class of one part of a composite model takes that part's config."""
    candidate = replace(start, class_name=name)
    with building(name, start.origin):
        wanted = candidate.model_class().config_class
    if wanted is not type(start.settings):
        for key in start.settings.sub_configs:
            inner: Any = getattr(start.settings, key, None)
            if type(inner) is wanted and isinstance(start.config.get(key), dict):
                return replace(candidate, part=key, config={"model_type": inner.model_type}).as_base(start.config)
    # The checkpoint's own config may be that of a part already.
    kind = start.config.get("model_type")
    parts = (key for key, inner in base_config.items() if isinstance(inner, dict) and inner.get("model_type") == kind)
    return candidate if kind == base_config.get("model_type") else replace(candidate, part=next(parts, None))


def _check_installed_release(model: TransformersModel, checkpoint: Checkpoint, base: Base, notes: Notes) -> None:
    """Refuse names that the installed transformers cannot place, and warn of settings that it would ignore."""
    for change in _CHANGES:
        if installed("transformers") < change.since and any(re.search(change.before, name) for name in model.shapes):
            _refuse(change, "The checkpoint", checkpoint.tensors)
            _refuse(change, base.name, base.tensors)
    if ignored := model.ignored_fields:
        notes.add(
            "warning",
            "newer-config",
            f"the config was saved by transformers 5, and the installed transformers loads it with another "
            f"{some(ignored)}. The output keeps that config, so it needs the major version that training ran with",
        )


def _refuse(change: _Change, holder: str, keys: Iterable[str]) -> None:
    """Such tensors would otherwise be reported as missing, or be taken for those of a smaller class."""
    if key := next(filter(re.compile(change.after).search, keys), None):
        since = ".".join(map(str, change.since))
        raise needs_newer("transformers", f"{holder} has {change.what}, as in transformers {since} and later ({key})")
