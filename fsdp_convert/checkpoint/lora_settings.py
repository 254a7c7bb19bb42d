"""What an adapter's tensors cannot tell: its alpha, and whatever else sets its scale or its start."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.adapters import DIFFUSERS_LORA, PEFT_CONFIG, Parts, adapter_config_in, read_adapter_config
from fsdp_convert.checkpoint.sidecars import Sidecars
from fsdp_convert.checkpoint.training_logs import Json, logged_arguments
from fsdp_convert.errors import CheckpointError, MissingOption, ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.storage.remote import open_place
from fsdp_convert.storage.store import LocalStore, Place

# Each field of PEFT's config, and what ms-swift, LLaMA-Factory, axolotl, TRL and verl call it in their arguments.
_SPELLINGS = {
    "r": ("r", "lora_r", "lora_rank"),
    "lora_alpha": ("lora_alpha",),
    "alpha_pattern": ("alpha_pattern", "lora_alpha_pattern"),
    "use_rslora": ("use_rslora", "peft_use_rslora"),
    "use_dora": ("use_dora", "peft_use_dora"),
    "init_lora_weights": ("init_lora_weights", "peft_init_lora_weights", "init_weights"),
    "layer_replication": ("layer_replication", "peft_layer_replication"),
    "alora_invocation_tokens": ("alora_invocation_tokens",),
}
# With one of these, the trainer loads an earlier adapter with that one's config, and ignores its own LoRA arguments.
_EARLIER_ADAPTER = ("adapter_name_or_path", "lora_model_dir", "adapters")
# With one of these, the trainer quantises the base as it loads it. A model's config has the last.
_QUANTISING = ("load_in_4bit", "load_in_8bit", "quantization_bit", "quant_bits", "quantization_config")
_QUANTISED_NAME = re.compile(r"[-_.](bnb|gptq|awq|nf4|[48]-?bit)\b", re.IGNORECASE)
# What can be written into a config without more than the arguments tell.
_SELF_CONTAINED = {"r", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights"}
_SELF_CONTAINED_START = re.compile(r"pissa(_niter_\d+)?|olora")
# PEFT takes no null for these, so a null is read as leaving the field out.
_ABSENT_IF_NULL = ("peft_type", "lora_alpha", "lora_dropout", "bias", "rank_pattern", "alpha_pattern")
_PLAIN_STARTS = ("true", "false", "gaussian", "orthogonal")  # they leave the base and the scale as they are


@dataclass(frozen=True)
class LoraSettings:
    fields: Json = field(default_factory=dict)  # named as in PEFT's config
    origin: Place | None = None  # the file that they came from
    is_whole_config: bool = False  # otherwise the tensors have to tell the other fields
    unproven: tuple[str, ...] = ()  # the alphas that other files give, each with why it was not taken

    @property
    def alpha(self) -> float | None:
        return self.fields.get("lora_alpha")

    @property
    def is_lora(self) -> bool:
        return bool(self.fields.get("peft_type", "LORA") == "LORA")

    @property
    def lacks_alpha(self) -> bool:
        return self.is_lora and self.alpha is None

    def require_alpha(self, checkpoint: Place) -> None:
        if not self.lacks_alpha:
            return
        problem = f"{self.origin or checkpoint} does not give the adapter's lora_alpha, which scales its effect."
        if self.unproven:
            problem += f" Not taken: {some(self.unproven)}."
        raise MissingOption(
            problem,
            "Pass --lora-alpha with the value from the training script, or --adapter-config. "
            "fsdp_convert.SaveConfigCallback stores it in future runs.",
            option="lora_alpha",
            question="lora_alpha, as in the training script",
        )


def find_lora_settings(
    sidecars: Sidecars, name: str, modules: dict[str, Parts], options: SourceOptions, notes: Notes, *, is_alone: bool
) -> LoraSettings:
    """From --adapter-config, else the saved config, else the run's arguments. --lora-alpha fills a gap.

    `is_alone` says that the checkpoint holds no other adapter, whose settings could be taken for this one's.
    """
    is_main = is_alone or name == "default"
    place = sidecars.adapter_config(name) or sidecars.find(DIFFUSERS_LORA)
    saved = place if place and (is_main or name == place.parent.name) else None
    if options.adapter_config:
        settings = _read_config(open_config(options.adapter_config))
        with suppress(ModelError, CheckpointError):  # the flag may be there to replace a config that is refused
            other = saved and _read_config(saved).alpha
            if other and settings.alpha not in (None, other):
                text = f"--adapter-config has lora_alpha {settings.alpha} and is used, but {saved} has {other}"
                notes.add("warning", "alpha-conflict", text)
    elif not saved or not (settings := _read_config(saved)).is_whole_config:
        settings = _from_arguments(sidecars, name, modules, options.lora_alpha, notes, is_main)
    return settings if options.lora_alpha is None else _with_alpha(settings, options.lora_alpha)


def open_config(path: StrPath) -> Place:
    place = open_place(os.fspath(path), LocalStore())
    place = (adapter_config_in(place) or place / PEFT_CONFIG) if place.entries else place
    if not place.is_file():
        raise ModelError(f"--adapter-config {place} does not exist. Pass the adapter_config.json that PEFT saved.")
    return place


def logged_settings(sidecars: Sidecars) -> list[object]:
    """All that this run's logs can tell about its adapters. The rest of a log changes while training runs."""
    found: list[object] = []
    for place, arguments, is_this_run in logged_arguments(sidecars):
        names = live if isinstance(live := arguments.get("peft_config"), dict) else {}
        fields = [_lora_fields(place, arguments, name, is_main=True) for name in ("default", *names)]
        if is_this_run and any(fields):
            found.append([fields, _continues_an_adapter(arguments)])
    return found


def sign_of_qlora(sidecars: Sidecars) -> Place | None:
    """A file of this run which shows that it trained on quantised weights."""
    records = [(place, arguments) for place, arguments, is_this_run in logged_arguments(sidecars) if is_this_run]
    if folder := sidecars.readable_config_folder():
        records.append((folder / "config.json", read_json(folder / "config.json")))
    for place, fields in records:
        if any(map(fields.get, _QUANTISING)):
            return place
    with suppress(CheckpointError, OSError):  # --base is how users get past a damaged record
        if (named := sidecars.named_base()) and _QUANTISED_NAME.search(named.name.rstrip("/").rpartition("/")[2]):
            return named.place
    return None


def merged_before(sidecars: Sidecars, base: str) -> tuple[Place, str] | None:
    """A log of LLaMA-Factory's, and the adapter that it last merged into a model of this name before training."""
    for place, arguments, is_this_run in logged_arguments(sidecars):
        given, model = arguments.get("adapter_name_or_path"), str(arguments.get("model_name_or_path"))
        adapters = given if isinstance(given, list) else str(given).split(",") if given else []
        merged = adapters if arguments.get("create_new_adapter") else adapters[:-1]  # the last one is trained further
        if is_this_run and merged and Path(model).name == Path(base).name:
            return place, str(merged[-1]).strip()
    return None


def factor_ranks(modules: dict[str, Parts]) -> list[int]:
    downs = (parts.get(key) for parts in modules.values() for key in ("lora_A.weight", "lora_embedding_A"))
    return sorted({tensor.shape[0] for tensor in downs if tensor and tensor.shape})


def _read_config(place: Place) -> LoraSettings:
    if not (config := read_adapter_config(place)):
        return LoraSettings()
    if config.get("layer_replication"):
        raise ModelError(
            f"{place} has layer_replication, which makes another model of the base and is not supported. "
            "--raw consolidates the tensors under their own names."
        )
    config = _typed(place, config)
    config.setdefault("peft_type", "LORA")  # a config that was written by hand may lack it, and PEFT's loader needs it
    # Version 0.1 made up an alpha that it could not find, and recorded that it had.
    record = place.parent / "conversion.json"
    made_up = read_json(record).get("guessed_lora_alpha") if record.is_file() else None
    if config.get("lora_alpha") == made_up:
        config.pop("lora_alpha", None)
    return LoraSettings(config, place, is_whole_config=True)


def _with_alpha(settings: LoraSettings, given: float) -> LoraSettings:
    given = int(given) if given == int(given) else given
    if settings.alpha is None and not settings.is_lora:
        raise ModelError(f"--lora-alpha does not apply to the PEFT method of {settings.origin}. Drop the flag.")
    if settings.alpha not in (None, given):
        raise ModelError(
            f"--lora-alpha is {given}, but {settings.origin} says lora_alpha is {settings.alpha}. Drop the flag, "
            "or, if that file is wrong, pass a corrected one as --adapter-config."
        )
    return replace(settings, fields=settings.fields | {"lora_alpha": given})


def _from_arguments(
    sidecars: Sidecars, name: str, modules: dict[str, Parts], given_alpha: float | None, notes: Notes, is_main: bool
) -> LoraSettings:
    """The settings on which all the logs agree that are shown to be this adapter's."""
    ranks, is_dora = factor_ranks(modules), any("lora_magnitude_vector" in parts for parts in modules.values())
    found: list[LoraSettings] = []
    unproven = []
    for place, arguments, is_this_run in logged_arguments(sidecars):
        fields = _lora_fields(place, arguments, name, is_main)
        if not (alpha := fields.get("lora_alpha")):
            continue
        if not is_this_run:
            unproven.append(f"{alpha} from {place}, which is for the output folder {arguments['output_dir']}")
        elif fields.get("r") not in ranks or (fields.get("use_dora") and not is_dora):
            unproven.append(f"{alpha} from {place}, whose rank or use_dora does not fit the tensors")
        elif _continues_an_adapter(arguments) and not _live_config(arguments, name):
            unproven.append(f"{alpha} from {place}, whose run loaded an earlier adapter with that one's settings")
        else:
            found.append(LoraSettings(fields, place))
    # The user settles between the logs of several runs in one folder. The step's own log is beyond doubt.
    own = [each for each in found if each.origin and each.origin.parent in sidecars.folders]
    agreeing = own or [each for each in found if given_alpha in (None, each.alpha)]
    if found and not agreeing:
        text = f"--lora-alpha is {given_alpha:g} and is used, but {found[0].origin} has {found[0].alpha}"
        notes.add("warning", "alpha-conflict", text)
    if len({each.alpha for each in agreeing}) != 1:
        unproven += [f"{each.alpha} from {each.origin}, which another log contradicts" for each in agreeing]
        return LoraSettings(unproven=tuple(unproven))
    settings = agreeing[0]
    _require_sufficient(settings, agreeing)
    taken = ", ".join(f"{key} {value}" for key, value in settings.fields.items() if key != "r")
    notes.add("assumption", "alpha-from-log", f"{taken}, as in {settings.origin}, and otherwise plain LoRA")
    return settings


def _require_sufficient(settings: LoraSettings, logs: list[LoraSettings]) -> None:
    remedy = "Pass --adapter-config with the run's adapter_config.json (`peft_config.save_pretrained` writes one)."
    for other in logs:
        if keys := [key for key in _SPELLINGS if other.fields.get(key) != settings.fields.get(key)]:
            raise ModelError(f"{settings.origin} and {other.origin} disagree on {some(keys)}. {remedy}")
    beyond = [key for key in settings.fields if key not in _SELF_CONTAINED]
    if (start := settings.fields.get("init_lora_weights")) and not _SELF_CONTAINED_START.fullmatch(str(start)):
        beyond.append(f"the initialiser {start}")
    if beyond:
        raise ModelError(f"{settings.origin} has {some(beyond)}, which needs the adapter's whole config. {remedy}")


def _live_config(arguments: Json, name: str) -> Json:
    """Trainer gives W&B the config of each of the live model's adapters, under its name."""
    configs = arguments.get("peft_config")
    config = configs.get(name) if isinstance(configs, dict) else None
    return config if isinstance(config, dict) else {}


def _continues_an_adapter(arguments: Json) -> bool:
    is_resumed_by_swift = "tuner_backend" in arguments and arguments.get("resume_from_checkpoint")
    is_loaded = is_resumed_by_swift or any(arguments.get(key) for key in _EARLIER_ADAPTER)
    return bool(is_loaded and not arguments.get("create_new_adapter"))


def _lora_fields(place: Place, arguments: Json, name: str, is_main: bool) -> Json:
    """A run's arguments as fields of PEFT's config, less those that are off."""
    arguments = _live_config(arguments, name) or (_with_implied(arguments) if is_main else {})
    fields = {key: arguments[word] for key, words in _SPELLINGS.items() for word in words if arguments.get(word)}
    if str(fields.get("init_lora_weights")).lower() in _PLAIN_STARTS:
        del fields["init_lora_weights"]
    with suppress(ModelError):  # such as a template, whose values are placeholders
        fields = _typed(place, fields)
        if arguments.get("finetuning_type") == "lora":  # LLaMA-Factory's defaults
            fields.setdefault("lora_alpha", 2 * fields.setdefault("r", 8))
        return {key: value for key, value in fields.items() if value}
    return {}


def _with_implied(arguments: Json) -> Json:
    """LLaMA-Factory and axolotl choose an initialiser through arguments of their own."""
    if arguments.get("pissa_init"):
        steps = arguments.get("pissa_iter", 16)
        return {"init_lora_weights": "pissa" if steps == -1 else f"pissa_niter_{steps}"} | arguments
    if isinstance(section := arguments.get("peft"), dict) and section.get("loftq_config"):
        return {"init_lora_weights": "loftq"} | arguments
    return arguments


def _typed(place: Place, config: Json) -> Json:
    """Each field in the form that PEFT takes, though a user or a tracker spelt it otherwise."""
    given = {key: value for key, value in config.items() if value is not None or key not in _ABSENT_IF_NULL}
    return {key: _typed_value(place, key, value) for key, value in given.items()}


def _typed_value(place: Place, key: str, value: Any) -> Any:
    if key in ("r", "lora_alpha", "lora_dropout"):
        return _number(place, key, value)
    if key in ("rank_pattern", "alpha_pattern") and isinstance(value, dict):
        return {pattern: _number(place, key, each) for pattern, each in value.items()}
    if not isinstance(value, str):
        return value
    if (switch := value.strip().lower()) in ("true", "false"):
        return switch == "true"
    if key.startswith("use_"):
        raise ModelError(f"{place} has {key} {value!r}, which should be true or false. Correct that field.")
    return value.strip().upper() if key in ("peft_type", "task_type") else value


def _number(place: Place, key: str, value: Any) -> float:
    is_rank = key in ("r", "rank_pattern")
    with suppress(ValueError):
        number = float(str(value))
        if number.is_integer() and (is_rank or not isinstance(value, float)):
            return int(number)
        if math.isfinite(number) and not is_rank:
            return number
    raise ModelError(f"{place} has {key} {value!r}, which should be a {'whole ' * is_rank}number. Correct that field.")
