"""A diffusers model as an `Architecture`."""

import copy
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.libraries.architecture import Architecture, Json, Own
from fsdp_convert.libraries.building import building, check_limits
from fsdp_convert.libraries.differences import brief, differences
from fsdp_convert.libraries.diffusers.inputs import EXAMPLE_INPUTS
from fsdp_convert.libraries.example_input import ExampleInput
from fsdp_convert.libraries.state import LoadResult, match_by_name
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class DiffusersModel(Architecture):
    library = "diffusers"
    weights_stem = "diffusion_pytorch_model"
    loaded_stems = ("diffusion_pytorch_model",)

    def model_class(self) -> Any:
        with building(self.class_name, self.origin):
            found = getattr(diffusers, self.class_name, None)
        if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
            raise ModelError(
                f"diffusers {diffusers.__version__} has no model class {self.class_name!r}, which {self.origin} needs. "
                "Check --model-class, upgrade diffusers, or use --raw."
            )
        return found

    def build(self, *, runnable: bool = False, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        check_limits(self.config, self.origin)
        with building(self.class_name, self.origin), init_empty_weights():
            model: torch.nn.Module = self.model_class().from_config(copy.deepcopy(self.config))
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter.data = parameter.data.to(dtype)
        return model.eval()

    @property
    def settings(self) -> Any:
        return self.module.config

    @property
    def parsed_config(self) -> Json:
        """Only the class's arguments count: a moving average saves its decay in the config too."""
        arguments = inspect.signature(self.model_class().__init__).parameters.values()
        values = {item.name: self.config.get(item.name, item.default) for item in arguments}
        return {key: _as_json(value) for key, value in values.items() if value is not inspect.Parameter.empty}

    def stays_float32(self, name: str, dtype: torch.dtype) -> bool:
        return any(part in name.split(".") for part in getattr(self.module, "_keep_in_fp32_modules", None) or ())

    def match_saved(self, tensors: dict[str, Lazy]) -> LoadResult:
        """The loader renames the attention layers of old autoencoders."""
        keys = {key: key for key in tensors}
        if fix_keys := getattr(self.module, "_fix_state_dict_keys_on_load", None):
            fix_keys(keys)
        loaded = match_by_name({name: tensors[key] for name, key in keys.items()}, self.shapes)
        return replace(loaded, renamed_from={name: keys[name] for name in loaded.tensors})

    def resized(self: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
        """Training for inpainting or control adds channels to the first or the last layer."""
        result = self
        for name, shape in shapes.items():
            if (expected := result.shapes.get(name, shape)) != shape and len(expected) == len(shape):
                before, after = next(pair for pair in zip(expected, shape) if pair[0] != pair[1])
                result = _with_channels(result, before, after, shapes, notes)
        return result

    @property
    def has_diffusers_lora(self) -> bool:
        return hasattr(self.model_class(), "load_lora_adapter")

    def config_files(self, dtype: torch.dtype | None) -> dict[str, Json]:
        return {"config.json": self.config | {"_class_name": self.class_name}}

    def loading_lines(self, source: str, more: str = "", dtype: torch.dtype | None = None) -> list[str]:
        typed = f", torch_dtype={dtype}" if dtype else ""
        return [f"model = diffusers.{self.class_name}.from_pretrained({source}{more}{typed})"]

    def example_inputs(self, tokenizer_file: Place, text: str | None = None) -> ExampleInput | None:
        row = EXAMPLE_INPUTS.get(self.class_name)
        inputs = row(self.settings) if row else None
        return ExampleInput(inputs) if inputs else None


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


def _misshapen(architecture: Architecture, shapes: dict[str, Shape]) -> set[str]:
    return {name for name, shape in shapes.items() if architecture.shapes.get(name, shape) != shape}


def _with_channels(architecture: Own, before: int, after: int, shapes: dict[str, Shape], notes: Notes) -> Own:
    """Scale the one count of channels that makes some tensors fit and spoils none."""
    config = architecture.parsed_config
    for key, old in config.items():
        if re.fullmatch(r"(in|out|conditioning)_channels", key) and type(old) is int and old * after % before == 0:
            changed = {key: old * after // before}
            if key == "in_channels" and config.get("out_channels", 0) is None:  # it would follow the input's
                changed["out_channels"] = old
            result = replace(architecture, config=architecture.config | changed)
            with suppress(ModelError):
                if _misshapen(result, shapes) < _misshapen(architecture, shapes):
                    notes.add(
                        "correction",
                        "config-corrected",
                        f"{key} {old} -> {changed[key]} (the checkpoint's layers have that many)",
                    )
                    return result
    return architecture


def offer(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[DiffusersModel]:
    """A config names its class, so there is one candidate. What the checkpoint's own config changed is taken over."""
    start = DiffusersModel(base.plain_config, options.model_class or base.named_class or "", base.origin, is_named=True)
    folder = checkpoint.sidecars.config_folder()
    own = read_json(folder / "config.json") if folder and not base.is_own_config else {}
    if not own.get("_class_name"):
        yield start
        return
    trained = start.as_saved(own)
    if trained.class_name != start.class_name:  # as when a ControlNet is made from a pipeline's UNet
        yield replace(trained, class_name=options.model_class or trained.class_name)
        return
    changes = list(differences(start.parsed_config, trained.parsed_config))
    for path, old, new in changes:
        notes.add(
            "correction", "config-corrected", f"{path[0]} {brief(old)} -> {brief(new)} (the checkpoint's own config)"
        )
    yield replace(start, config=start.config | {path[0]: trained.parsed_config[path[0]] for path, _, _ in changes})
