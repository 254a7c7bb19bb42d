"""PEFT's names for tensors, in memory and on disk, and the sorting of a state dict by them."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from fsdp_convert.formats.damage import parsing, read_json
from fsdp_convert.formats.safetensors_files import read_header
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy

PEFT_PREFIX = "base_model.model."
PROMPT_PREFIX = "base_model."  # a learnt prompt changes no layer, so no tuner wraps the model
UNNAMED = ""  # Trainer strips the adapter's name from the keys

_TOKENS = "token_adapter.trainable_tokens_delta"
_PARTS = f"lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector|{_TOKENS}"
_LORA = re.compile(rf"(.+?)\.({_PARTS})(?:\.(?!weight$|bias$)([^.]+))?(?:\.(weight|bias))?")
_VARIANT = re.compile(r"(.+?)\.(lora_\w+)((?:\.[^.]+)*)")
_SAVED = re.compile(r"(.+?)\.modules_to_save\.(.+)")
_PEFT_ROOT = re.compile(r"(?<![^.])base_model\.model\.")
_WRAPPING = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module)(?=\.|$)")
_PROMPT = re.compile(r"(.*\.)?(prompt_embeddings|prompt_encoder\.[^.]+\.embedding\.weight)")
_BESIDE_PROMPT = re.compile(r"prompt_embeddings$|prefix_task_|(prompt_encoder|word_embeddings|base_model)\.")

Parts = dict[str, Lazy]  # such as `lora_A.weight`, as adapter files spell them
PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"
_METADATA_KEY = "lora_adapter_metadata"


@dataclass
class PeftTensors:
    plain: dict[str, Lazy] = field(default_factory=dict)  # under the names that the model has without PEFT
    lora: dict[str, dict[str, Parts]] = field(default_factory=dict)  # adapter -> module -> parts
    copies: dict[str, dict[str, Lazy]] = field(default_factory=dict)  # adapter -> plain name -> `modules_to_save`
    spare: list[Lazy] = field(default_factory=list)  # second copies that PEFT keeps


def plain_name(key: str) -> str:
    return _WRAPPING.sub("", key)


def lora_part(key: str) -> tuple[str, str, str] | None:
    """The adapter's name, the module and the part, if a key is LoRA's."""
    if not (match := _LORA.fullmatch(key)):
        return None
    module, part, name, suffix = match.groups()
    return name or UNNAMED, module, f"{part}.{suffix}" if suffix and part in ("lora_A", "lora_B") else part


def peft_root(key: str) -> str | None:
    """The start of a key up to where a `PeftModel` would keep the model that it wraps."""
    return key[: match.end()] if (match := _PEFT_ROOT.search(key)) else None


def is_peft_key(key: str) -> bool:
    """Whether a key is LoRA's, or that of a module which PEFT wrapped."""
    return bool(lora_part(key) or _SAVED.fullmatch(key) or _WRAPPING.search(key))


def is_tokens_only(parts: Parts) -> bool:
    """Whether a module has trainable tokens, and no LoRA."""
    return parts.keys() == {_TOKENS}


def variant_parts(parts: Parts) -> list[str]:
    """The tensors that a variant adds to those of LoRA and DoRA, such as KaSA's `lora_diag`."""
    return [part for part in parts if not re.match(rf"({_PARTS})\b", part)]


def prompt_root(keys: Collection[str]) -> str | None:
    """The prefix of the `PeftModel`, if the keys are those of prompt tuning, prefix tuning or P-tuning.

    An ordinary module can have a `prompt_embeddings` too, but it then has layers of its own beside it.
    """
    for match in filter(None, map(_PROMPT.fullmatch, keys)):
        root = match[1] or ""
        inner = [key[len(root) :] for key in keys if key.startswith(root)]
        is_adapter_alone = match[2] == "prompt_embeddings"
        if all(_BESIDE_PROMPT.match(key) and not (is_adapter_alone and re.search(r"\.\d+\.", key)) for key in inner):
            return root
    return None


def adapter_names(keys: list[str]) -> list[str]:
    return sorted({found[0] for key in keys if (found := lora_part(key))})


def _variant_part(key: str, adapted: set[tuple[str, str]]) -> tuple[str, str, str] | None:
    """Like `lora_part`, for any other tensor of a LoRA layer. PEFT's loader shows later whether its layer holds it.

    `adapted` pairs each adapter's name with each module that has its factors.
    """
    if not (match := _VARIANT.fullmatch(key)):
        return None
    module, attribute, rest = match.groups()
    name, dot, inner = rest[1:].partition(".")
    if (name, module) in adapted:
        return name, module, attribute + dot + inner
    return (UNNAMED, module, attribute + rest) if (UNNAMED, module) in adapted else None


def _as_peft_spells(parts: Parts) -> Parts:
    """Trainers with their own LoRA layers, such as prime-rl, keep the factors as bare parameters."""
    is_bare = parts.keys() == {"lora_A", "lora_B"}  # so are AdaLoRA's, but it has a third tensor
    return {f"{part}.weight": tensor for part, tensor in parts.items()} if is_bare else parts


def sort_tensors(tensors: dict[str, Lazy]) -> PeftTensors:
    result, names = PeftTensors(), adapter_names(list(tensors))
    adapted = {found[:2] for key in tensors if (found := lora_part(key))}
    originals = {}
    for key, tensor in tensors.items():
        if found := lora_part(key) or _variant_part(key, adapted):
            name, module, part = found
            result.lora.setdefault(name, {}).setdefault(module, {})[part] = tensor
        elif match := _SAVED.fullmatch(key):
            module, rest = match.groups()
            name, _, inner = rest.partition(".")
            if not inner or (name not in names and names == [UNNAMED]):
                name, inner = UNNAMED, rest
            result.copies.setdefault(name, {})[f"{plain_name(module)}.{inner}"] = tensor
        elif ".original_module." in key:
            originals[plain_name(key)] = tensor
        elif ".token_adapter.trainable_tokens_original." in key:  # the embedding's rows before training
            result.spare.append(tensor)
        else:
            result.plain[plain_name(key)] = tensor
    for name, tensor in originals.items():
        if name in result.plain:  # beside an original, the bare name is the trained copy
            result.copies.setdefault(UNNAMED, {}).setdefault(name, result.plain[name])
            result.spare.append(result.plain[name])
        result.plain[name] = tensor
    for modules in result.lora.values():
        modules.update({module: _as_peft_spells(parts) for module, parts in modules.items()})
    return result


def adapter_config_in(folder: Place) -> Place | None:
    """The file that holds the config of the adapter in a folder, if there is one."""
    return next((folder / name for name in (PEFT_CONFIG, DIFFUSERS_LORA) if (folder / name).is_file()), None)


def read_adapter_config(place: Place) -> dict[str, Any]:
    """diffusers' file gives nothing if its header has no config, or those of several parts."""
    if not place.name.endswith(".safetensors"):
        return read_json(place)
    with parsing(place):
        metadata = json.loads(read_header(place)[1]).get("__metadata__") or {}
        fields = json.loads(metadata.get(_METADATA_KEY, "{}"))
        parts = {key.rpartition(".")[0] for key in fields}
        return {key.rpartition(".")[2]: value for key, value in fields.items()} if len(parts) == 1 else {}


def as_diffusers_lora(
    config: dict[str, Any], tensors: dict[str, Lazy], part: str | None
) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The file's tensors and metadata. A pipeline's loader wants each name to begin with that of the adapted part."""
    prefix = f"{part}." if part else ""
    fields = {prefix + key: value for key, value in config.items() if key != "base_model_name_or_path"}
    named = {prefix + key.removeprefix(PEFT_PREFIX): tensor for key, tensor in tensors.items()}
    return named, {_METADATA_KEY: json.dumps(fields, sort_keys=True)}


def from_diffusers_lora(tensors: dict[str, Lazy], part: str | None) -> dict[str, Lazy]:
    """The tensors of diffusers' file, named as in PEFT's."""
    return {PEFT_PREFIX + key.removeprefix(f"{part}." if part else ""): tensor for key, tensor in tensors.items()}
