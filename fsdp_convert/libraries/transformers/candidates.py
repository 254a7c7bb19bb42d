"""The transformers classes that a checkpoint of some base could have been trained as."""

from collections.abc import Iterator
from dataclasses import replace

from transformers.models.auto import modeling_auto

from fsdp_convert.checkpoint.base import Base, named_class, saved_adapter_config, unquantised
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.building import building
from fsdp_convert.libraries.transformers.architecture import TransformersModel
from fsdp_convert.libraries.transformers.config import adopt_own_config
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes

_LIKELIEST = ("CausalLM", "ConditionalGeneration", "SequenceClassification", "MaskedLM", "TokenClassification")
_TASK_ENDINGS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


def offer(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[TransformersModel]:
    """The classes that a flag or a file names come first, then the others of the base's model type."""
    revision = base.hub.commit if base.hub else None
    start, own = TransformersModel(base.plain_config, "", base.origin, revision, options.trust_remote_code), {}
    if (folder := checkpoint.records.config_folder()) and not base.is_own_config:
        own = unquantised(read_json(folder / "config.json"))
        start = adopt_own_config(start, own, notes)
    family, ending = _family(start), _task_ending(saved_adapter_config(checkpoint, options))
    named = [name for name in family if ending and name.endswith(ending)]
    named += [name for config in (own, base.config) if (name := named_class(config))]
    if options.model_class:
        named = family = [options.model_class]
    failures, names = [], list(dict.fromkeys([*named, *family]))
    for name in names:
        try:
            candidate = _with_class(start, name)
        except ModelError as error:
            failures.append(error)
            continue
        yield replace(candidate, is_named=name in named)
    if not names:
        raise ModelError(f"transformers has no class for the model type of {base.name}. Pass --model-class.")
    if len(failures) == len(names):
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
    for table, classes in vars(modeling_auto).items():
        if table.startswith("MODEL") and table.endswith("_MAPPING_NAMES"):
            found = classes.get(kind, ())
            names += [found] if isinstance(found, str) else found
    if any(name.endswith("ForMaskedLM") for name in names) and not is_decoder:
        # An encoder's causal class has the tensors of its masked one, and only the config tells them apart.
        return [name for name in names if name != modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)]
    return names


def _with_class(start: TransformersModel, name: str) -> TransformersModel:
    """A text-only class of a multimodal base takes the config's text part."""
    candidate, text = replace(start, class_name=name), start.text_settings
    with building(name, start.origin):
        wanted = candidate.model_class().config_class
    if wanted is type(text) and text is not start.settings and isinstance(start.config.get("text_config"), dict):
        shared = {key: start.config[key] for key in ("tie_word_embeddings",) if key in start.config}
        return replace(candidate, config={"model_type": text.model_type, **shared, **start.config["text_config"]})
    return candidate
