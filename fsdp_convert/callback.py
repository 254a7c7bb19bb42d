"""Saving what sharded checkpoints leave out, from a Trainer or any training loop. Nothing here stops training."""

import copy
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import PreTrainedModel, TrainerCallback

from fsdp_convert.libraries.transformers.inputs import witness_input
from fsdp_convert.libraries.witness import WITNESS_FILE, Witness, record_witness
from fsdp_convert.messages import cause
from fsdp_convert.options import StrPath

_LOG = logging.getLogger("fsdp_convert.callback")


class SaveConfigCallback(TrainerCallback):  # type: ignore[misc, unused-ignore]
    """Put the config, tokenizer and adapter config beside each checkpoint, so that converting it needs no flag.

        trainer.add_callback(fsdp_convert.SaveConfigCallback())

    With `witness=True` it also records the live model's output for a short input, which conversion checks against.
    It saves what it can, logs a warning for the rest, and never raises.
    """

    def __init__(self, witness: bool = False) -> None:
        self.witness = witness

    def on_save(
        self, args: Any, state: Any, control: Any, model: Any = None, processing_class: Any = None, **_: Any
    ) -> None:
        with _saving("anything"):
            folder = Path(args.output_dir) / f"checkpoint-{state.global_step}"
            _save(model, folder, processing_class, witness=self.witness, writes=args.should_save and folder.is_dir())


def save_config(model: torch.nn.Module, folder: StrPath, tokenizer: Any = None, witness: bool = False) -> None:
    """`SaveConfigCallback` for a loop without Trainer. Call it after saving a checkpoint, with that step's folder.

    Only rank 0 writes. `witness=True` runs the model once, so every rank must then make the call.
    """
    with _saving("anything"):
        is_first = not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0
        _save(model, Path(folder).expanduser(), tokenizer, witness=witness, writes=is_first)


@contextmanager
def _saving(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # logged, since a filter could turn `warnings.warn` into an error
        _LOG.warning("fsdp-convert could not save %s beside the checkpoint (%s). Training goes on.", what, cause(error))


def _save(model: Any, folder: Path, tokenizer: Any, *, witness: bool, writes: bool) -> None:
    recorded = None
    if witness:
        with _saving("a witness"):
            recorded = _record(model)
    if not writes:
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / WITNESS_FILE).unlink(missing_ok=True)  # one from an earlier save would refuse these weights
    if recorded:
        with _saving("a witness"):
            (folder / WITNESS_FILE).write_bytes(recorded.to_bytes())
    if tokenizer is not None:
        with _saving("the tokenizer"):
            tokenizer.save_pretrained(folder)
    with _saving("the model's config"):
        _save_model_config(model, folder)
    with _saving("the adapter's config"):
        _save_adapter_configs(model, folder)
    with _saving("the sentence-transformers modules"):
        if _is_from("sentence_transformers", inner := _unwrapped(model)):
            _save_modules(inner, folder)


def _unwrapped(model: Any) -> Any:
    """The model inside the wrappers that only pass a call on: DDP, FSDP, torch.compile and PEFT."""
    while True:
        if hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        elif model._modules.keys() in ({"module"}, {"_orig_mod"}, {"_fsdp_wrapped_module"}):
            (model,) = model.children()
        else:
            return model


def _own_class(module: Any) -> type:
    """FSDP2 replaces a module's class by a subclass that exists nowhere else."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed"))


def _is_from(library: str, module: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(module).__mro__)


def _backbones(module: Any) -> list[Any]:
    """The outermost models within a module that have a library's config."""
    if isinstance(module, PreTrainedModel) or (_is_from("diffusers", module) and hasattr(module, "save_config")):
        return [module]
    return [backbone for child in module.children() for backbone in _backbones(child)]


def _save_model_config(model: Any, folder: Path) -> None:
    backbones = _backbones(_unwrapped(model))
    if any(other.config != backbones[0].config for other in backbones):
        raise ValueError("the module holds several different models, and one config cannot describe them")
    if not backbones:
        return
    backbone, class_name = backbones[0], _own_class(backbones[0]).__name__
    if isinstance(backbone, PreTrainedModel):
        config, base = copy.deepcopy(backbone.config), backbone.name_or_path
        config.architectures = [class_name]
        config.save_pretrained(folder)
        if backbone.can_generate():
            (folder / "generation_config.json").write_text(backbone.generation_config.to_json_string(), "utf-8")
    else:
        base = backbone.config.get("_name_or_path")
        _write_json(folder / "config.json", json.loads(backbone.to_json_string()) | {"_class_name": class_name})
    if base:  # transformers drops it from the config that it saves
        (folder / "base_model.txt").write_text(f"{Path(base).resolve() if Path(base).is_dir() else base}\n", "utf-8")


def _adapted(model: Any) -> Any:
    """The outermost module that has adapters, or None."""
    return next((module for module in model.modules() if getattr(module, "peft_config", None)), None)


def _active_adapters(model: Any) -> list[str]:
    layers = (module for module in model.modules() if hasattr(type(module), "get_base_layer"))
    return next(([] if layer.disable_adapters else list(layer.active_adapters) for layer in layers), [])


def _save_adapter_configs(model: Any, folder: Path) -> None:
    adapters = adapted.peft_config if (adapted := _adapted(model)) is not None else {}
    for name, settings in adapters.items():
        if len(adapters) > 1:
            settings.save_pretrained(folder / name)
        # Trainer saves the active adapter alone, without its name.
        if len(adapters) == 1 or [name] == _active_adapters(model):
            settings.save_pretrained(folder)


def _save_modules(model: Any, folder: Path) -> None:
    """A SentenceTransformer's list of modules and their configs. Its own `save` would gather the weights."""
    listed = []
    for index, (name, module) in enumerate(model.named_children()):
        module = _unwrapped(module)
        kind = _own_class(module)
        path = "" if index == 0 and getattr(module, "save_in_root", False) else f"{index}_{kind.__name__}"
        (folder / path).mkdir(exist_ok=True)
        if hasattr(module, "get_config_dict"):
            _write_json(folder / path / getattr(module, "config_file_name", "config.json"), module.get_config_dict())
        arguments = (getattr(model, "module_kwargs", None) or {}).get(name)
        entry = {"idx": index, "name": name, "path": path, "type": f"{kind.__module__}.{kind.__name__}"}
        listed.append(entry | ({"kwargs": arguments} if arguments else {}))
    _write_json(folder / "modules.json", listed)
    fields = ("model_type", "prompts", "default_prompt_name", "similarity_fn_name")
    settings = {field: getattr(model, field) for field in fields if hasattr(model, field)}
    _write_json(folder / "config_sentence_transformers.json", settings)


def _write_json(file: Path, document: Any) -> None:
    file.write_text(json.dumps(document, indent=2) + "\n", "utf-8")


def _record(model: Any) -> Witness:
    if not isinstance(inner := _unwrapped(model), PreTrainedModel):
        raise TypeError(f"no input is known for {_own_class(inner).__name__}, which is not a transformers model")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module  # its own forward pass would broadcast buffers
    return record_witness(model, witness_input(inner), _own_class(inner).__name__, _active_adapters(model))
