"""Corrections to the base's config. They are made in its own JSON, so that whatever read that reads the result."""

import copy
import inspect
import json
from dataclasses import replace
from typing import Any

import torch

from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture, Json, Own
from fsdp_convert.libraries.differences import brief, differences
from fsdp_convert.libraries.releases import installed, release_of
from fsdp_convert.reports import Notes
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.dtypes import dtype_name

_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor")


def with_floats(document: Json) -> Json:
    """transformers 5 writes infinity, which JSON lacks, as `{"__float__": "Infinity"}`."""

    def decode(item: Json) -> Any:
        return float(item["__float__"]) if item.keys() == {"__float__"} else item

    return dict(json.loads(json.dumps(document), object_hook=decode))


def _major_version(document: Json) -> tuple[int, ...]:
    return release_of(document.get("transformers_version"))[:1]


def _without(document: Json, field: str) -> Json:
    kept = {key: value for key, value in document.items() if key != field}
    return {key: _without(value, field) if isinstance(value, dict) else value for key, value in kept.items()}


def _is_flat(document: Json) -> bool:
    """Version 4 wrote some language models' fields at the top, where a `text_config` would hide them all."""
    return "hidden_size" in document and not document.get("text_config")


def _assign(document: Json, path: tuple[str, ...], value: Any) -> None:
    if path[0] == "text_config" and path[1:] and _is_flat(document):
        path = path[1:]
    for step in path[:-1]:
        document = document.setdefault(step, {})
    if path[-1] == "rope_parameters" and "rope_parameters" not in document and "rope_type" in (value or {}):
        # Keep the spelling of transformers 4, which other engines read.
        document.update({key: value[key] for key in _ROPE_FIELDS if key in value})
        scaling = {key: item for key, item in value.items() if key not in _ROPE_FIELDS}
        if value["rope_type"] != "default" or document.get("rope_scaling"):
            document["rope_scaling"] = None if value["rope_type"] == "default" else scaling
    else:
        document[path[-1]] = value


def adopt_own_config(base: Own, own: Json, notes: Notes) -> Own:
    """Take over what the checkpoint's own config says differently in meaning."""
    if _major_version(own) == (4,):  # it saves the field of a base from version 5 again, but trained without it
        own = _without(own, "rope_parameters")
    trained = replace(base, config={**own, "auto_map": base.config["auto_map"]} if "auto_map" in base.config else own)
    ours, theirs = trained.settings, base.settings
    texts = [config.get_text_config() for config in (ours, theirs)]
    widths = [getattr(text, "hidden_size", None) for text in texts]
    if texts[0].model_type != texts[1].model_type or widths[0] != widths[1]:
        raise ModelError(
            f"The checkpoint's config.json describes a {ours.model_type} model with hidden_size {widths[0]}, but "
            f"{base.origin} is a {theirs.model_type} model with hidden_size {widths[1]}. Pass the model that "
            "training started from as --base."
        )
    if ours.model_type != theirs.model_type:
        notes.add(
            "correction",
            "config-corrected",
            f"model_type {theirs.model_type} -> {ours.model_type} (the checkpoint's own config)",
        )
        return trained
    wanted, document = ours.to_dict(), copy.deepcopy(base.config)
    for path, old, new in differences(theirs.to_dict(), wanted):
        _assign(document, path, new)
        if path[-1] != "label2id":
            notes.add(
                "correction",
                "config-corrected",
                f"{'.'.join(path)} {brief(old)} -> {brief(new)} (the checkpoint's own config)",
            )
    if document != base.config and _major_version(own) > installed("transformers")[:1]:
        return trained  # a field that the newer version renamed would be corrected to its default
    corrected = replace(base, config=document)
    return trained if any(differences(corrected.settings.to_dict(), wanted)) else corrected


def _with_text_field(architecture: Own, field: str, value: Any) -> Own:
    """Set a field of the language model, at each level of a nested config that has it."""
    config, document = architecture.settings, copy.deepcopy(architecture.config)
    text = config.get_text_config()
    nested = next((key for key in config.sub_configs if getattr(config, key, None) is text), None)
    field = getattr(text, "attribute_map", {}).get(field, field)
    if nested:
        _assign(document, (nested, field), value)
    if not nested or field in document or (field == "tie_word_embeddings" and hasattr(config, field)):
        document[field] = value
    return replace(architecture, config=document)


def _with_labels(architecture: Own, count: int) -> Own:
    document = {key: value for key, value in architecture.config.items() if key not in ("num_labels", "_num_labels")}
    document["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
    document["label2id"] = {f"LABEL_{index}": index for index in range(count)}
    return replace(architecture, config=document)


def _changed_rows(architecture: Architecture, shapes: dict[str, Shape]) -> dict[str, tuple[int, int]]:
    """The matrices that differ from the base's in their rows alone, with the rows before and after."""
    expected = architecture.shapes
    return {
        name: (expected[name][0], shape[0])
        for name, shape in shapes.items()
        if len(shape) == len(expected.get(name, ())) == 2 and shape[1] == expected[name][1] and shape != expected[name]
    }


def with_vocabulary(architecture: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
    old, changed = architecture.vocabulary, _changed_rows(architecture, shapes)
    names = {*filter(None, architecture.embeddings), "lm_head.weight"}  # a CTC model declares no embeddings
    names.update(*(group for group in architecture.ties if names & set(group)))
    growths = [after - before for name, (before, after) in sorted(changed.items()) if name in names]
    if not old or not growths:
        return architecture
    new = old + growths[0]
    result = _with_text_field(architecture, "vocab_size", new)
    if result.config.get("decoder_vocab_size") == old:
        result = _with_text_field(result, "decoder_vocab_size", new)
    for before, after in set(_changed_rows(result, shapes).values()):  # tables with a size of their own, as in Gemma 4
        for field, size in result.text_settings.to_dict().items():
            if "vocab_size" in field and size == before and after == new:
                result = _with_text_field(result, field, new)
    change = "larger" if new > old else "smaller"
    notes.add("correction", "vocab-size", f"vocab_size {old} -> {new} (the checkpoint's embeddings are {change})")
    return result


def with_label_count(architecture: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
    for name, (before, after) in _changed_rows(architecture, shapes).items():
        if before == getattr(architecture.settings, "num_labels", None):
            result = _with_labels(architecture, after)
            if result.shapes[name][0] == after:
                notes.add(
                    "correction", "label-count", f"{after} labels (the rows of {name}); their names are not stored"
                )
                return result
    return architecture


def untied(tied: Own) -> Own | None:
    """In T5 and its relatives the flag also scales the logits, so a forward pass that reads it keeps it."""
    result = _with_text_field(tied, "tie_word_embeddings", False)
    forward = getattr(inspect.unwrap(type(tied.module).forward), "__code__", None)
    before, after = tied.text_settings.to_dict(), result.text_settings.to_dict()
    if (forward and "tie_word_embeddings" in forward.co_names) or before.get("scale_decoder_outputs"):
        return None
    changed = {path[-1] for path, _, _ in differences(before, after)}
    return result if changed <= {"tie_word_embeddings"} and tied.ties != result.ties else None


def final_config(architecture: Architecture, dtype: torch.dtype | None) -> Json:
    document = copy.deepcopy(architecture.config)
    document["architectures"] = [architecture.class_name]
    if dtype is not None:
        if not {"dtype", "torch_dtype"} & document.keys():
            is_old = str(document.get("transformers_version", "4")).startswith("4")
            document["torch_dtype" if is_old else "dtype"] = None
        _set_dtype(document, dtype_name(dtype))
    return document


def _set_dtype(document: Json, name: str) -> None:
    for key, value in document.items():
        if key in ("dtype", "torch_dtype"):
            document[key] = name
        elif isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            _set_dtype(value, name)
