"""The two forms of a saved adapter: PEFT's two files, and diffusers' one file with the config in its header."""

import json
from typing import Any

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX
from fsdp_convert.formats.damage import parsing, read_json
from fsdp_convert.formats.safetensors_files import read_header
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_LORA = "pytorch_lora_weights.safetensors"
_METADATA_KEY = "lora_adapter_metadata"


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
