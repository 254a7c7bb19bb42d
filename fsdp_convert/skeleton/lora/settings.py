"""What an adapter's tensors cannot tell: which adapter is meant, its saved config, and its alpha."""

from dataclasses import dataclass, replace
from typing import Any

from fsdp_convert.checkpoint.adapter_files import DIFFUSERS_LORA, read_adapter_config
from fsdp_convert.checkpoint.adapters import UNNAMED, adapter_names
from fsdp_convert.checkpoint.base import open_config
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import LocalStore, Place

_DEFAULT_RANK = 8  # PEFT's


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any] | None  # a whole adapter config, if one was found
    origin: str  # where the config or the alpha came from
    alpha: float | None  # None if unknown
    rank: int | None = None  # as a trainer's own file records it

    @property
    def is_lora(self) -> bool:
        return bool((self.config or {}).get("peft_type", "LORA") == "LORA")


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
        notes.add(
            "note", "other-adapters", f"took the adapter {name}; --adapter-name takes {some(set(stored) - {name})}"
        )
    return name, name


def find_settings(
    checkpoint: Checkpoint, name: str, options: SourceOptions, notes: Notes, *, is_alone: bool
) -> Settings:
    """`is_alone` says that the checkpoint holds no other adapter, whose config could be taken for this one's."""
    saved = checkpoint.records.adapter_config(name) or checkpoint.records.find(DIFFUSERS_LORA)
    if saved and not is_alone and name not in ("default", saved.parent.name):
        saved = None
    if options.adapter_config:
        settings = _read_config(open_config(options.adapter_config, LocalStore()))
        if (
            saved
            and (other := read_adapter_config(saved).get("lora_alpha")) != settings.alpha
            and None not in (other, settings.alpha)
        ):
            notes.add(
                "warning",
                "alpha-conflict",
                f"--adapter-config has lora_alpha {settings.alpha} and is used, but {saved} has {other}",
            )
    elif saved:
        settings = _read_config(saved)
    elif place := checkpoint.records.find("lora_train_meta.json"):
        meta = read_json(place)
        settings = Settings(None, str(place), meta.get("lora_alpha") or None, meta.get("r"))
    else:
        settings = Settings(None, "--lora-alpha", None)
    return settings if options.lora_alpha is None else _with_alpha(settings, options.lora_alpha)


def _read_config(place: Place) -> Settings:
    if not (config := read_adapter_config(place)) and place.name == DIFFUSERS_LORA:
        return Settings(None, "--lora-alpha", None)
    if config.get("layer_replication"):
        raise ModelError(
            f"{place} has layer_replication, which makes another model of the base and is not supported. "
            "--raw consolidates the tensors under their own names."
        )
    settings, record = Settings(config, str(place), config.get("lora_alpha")), place.parent / "conversion.json"
    if settings.is_lora and settings.alpha is None:  # PEFT's default would be a guess that nobody is told of
        return replace(settings, config=config | {"lora_alpha": 2 * config.get("r", _DEFAULT_RANK)})
    is_our_guess = record.is_file() and read_json(record).get("guessed_lora_alpha") == settings.alpha
    return replace(settings, alpha=None) if is_our_guess else settings


def _with_alpha(settings: Settings, given: float) -> Settings:
    given = int(given) if given == int(given) else given
    if settings.alpha is None and not settings.is_lora:
        raise ModelError(f"--lora-alpha does not apply to the PEFT method of {settings.origin}. Drop the flag.")
    if settings.alpha not in (None, given):
        raise ModelError(
            f"--lora-alpha is {given}, but {settings.origin} says lora_alpha is {settings.alpha}. Drop the flag, "
            "or, if that file is wrong, pass a corrected one as --adapter-config."
        )
    return replace(settings, alpha=given, config=settings.config and settings.config | {"lora_alpha": given})
