"""What an adapter's tensors cannot tell: which adapter is meant, its saved config, and its alpha."""

import re
from dataclasses import dataclass
from typing import Any

from fsdp_convert.checkpoint.adapters import UNNAMED, adapter_names
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.damage import read_json
from fsdp_convert.errors import ModelError
from fsdp_convert.findings import Notes
from fsdp_convert.options import SourceOptions
from fsdp_convert.skeleton.base import open_config
from fsdp_convert.tensors.store import LocalStore
from fsdp_convert.wording import some


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any] | None  # a whole adapter config, if one was found
    origin: str  # where the config or the alpha came from
    alpha: float | None  # None if unknown
    rank: int | None = None  # as a trainer's own file records it


def choose_adapter(stored: list[str], trained: list[str] | None, wanted: str | None, notes: Notes) -> tuple[str, str]:
    """The adapter's name in the checkpoint's keys, and the name that it had in training."""
    in_optimizer = [name for name in adapter_names(trained or []) if name != UNNAMED]
    if stored in ([UNNAMED], []):
        if wanted and in_optimizer and wanted not in in_optimizer:
            raise ModelError(f"--adapter-name {wanted} is not in the checkpoint, which holds {some(in_optimizer)}.")
        return UNNAMED, wanted or (in_optimizer[0] if len(in_optimizer) == 1 else "default")
    if wanted and wanted not in stored:
        raise ModelError(f"--adapter-name {wanted} is not in the checkpoint, which holds {some(stored)}.")
    candidates = [wanted] if wanted else [name for name in stored if name in in_optimizer] or stored
    if len(candidates) > 1 and "default" not in candidates:
        raise ModelError(f"The checkpoint holds several adapters: {some(candidates)}. Pass --adapter-name.")
    name = candidates[0] if len(candidates) == 1 else "default"
    if len(stored) > 1 and not wanted:
        notes.add("note", f"took the adapter {name}; --adapter-name takes {some(set(stored) - {name})}")
    return name, name


def find_settings(checkpoint: Checkpoint, name: str | None, options: SourceOptions, notes: Notes) -> Settings:
    records, given = checkpoint.records, options.lora_alpha
    given = int(given) if given is not None and given == int(given) else given
    saved = records.adapter_config(name)
    place = open_config(options.adapter_config, LocalStore()) if options.adapter_config else saved
    if place:
        config = read_json(place)
        settings = Settings(config, str(place), config.get("lora_alpha", 8))
        record = place.parent / "conversion.json"
        if record.is_file() and read_json(record).get("guessed_lora_alpha") == settings.alpha:
            return Settings(config | ({"lora_alpha": given} if given else {}), str(place), given)
        if saved and options.adapter_config and (other := read_json(saved).get("lora_alpha")) != settings.alpha:
            notes.add(
                "warning", f"--adapter-config has lora_alpha {settings.alpha} and is used, but {saved} has {other}"
            )
    elif place := records.find("lora_train_meta.json"):
        meta = read_json(place)
        settings = Settings(None, str(place), meta.get("lora_alpha") or None, meta.get("r"))
    else:
        return Settings(None, "--lora-alpha", given)
    if given is not None and settings.alpha is not None and given != settings.alpha:
        raise ModelError(
            f"--lora-alpha is {given}, but {settings.origin} says lora_alpha is {settings.alpha}. Drop the flag, "
            "or, if that file is wrong, pass a corrected one as --adapter-config."
        )
    return Settings(settings.config, settings.origin, settings.alpha or given, settings.rank)


def task_class(checkpoint: Checkpoint, options: SourceOptions) -> str | None:
    """The ending of the class name that a saved adapter config implies."""
    given = options.adapter_config
    place = open_config(given, LocalStore()) if given else checkpoint.records.adapter_config(options.adapter_name)
    config = read_json(place) if place else {}
    endings = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
    named = (config.get("auto_mapping") or {}).get("base_model_class")
    return endings.get(str(config.get("task_type"))) or (re.sub("^FSDP", "", named) if named else None)
