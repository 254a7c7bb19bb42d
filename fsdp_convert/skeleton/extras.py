"""Trained tensors that lie outside the model: a pipeline's other modules, a value head, the rest of a user's module."""

import re
from dataclasses import dataclass, field

from fsdp_convert.checkpoint.adapters import UNNAMED, sort_tensors
from fsdp_convert.checkpoint.layouts import pretrained_weights
from fsdp_convert.checkpoint.optimizer import trained_names
from fsdp_convert.checkpoint.skip_reasons import Skip, SkippedTensors, SkipReason
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.matching import ModelMatch
from fsdp_convert.skeleton.skipping import skip_spares
from fsdp_convert.tensors.lazy import Lazy

# A folder of their own, because some loaders read every safetensors file beside the config.
EXTRA_FOLDER = "extra/"


@dataclass(frozen=True)
class Extras:
    files: dict[str, dict[str, Lazy]] = field(default_factory=dict)  # each file of the output, with its tensors
    model_prefix: str = ""  # of the model's names in the module that holds these too, such as `backbone.`

    def tensors(self) -> list[Lazy]:
        return [tensor for tensors in self.files.values() for tensor in tensors.values()]


def without_peft(outside: dict[str, Lazy], adapter_name: str, skipped: SkippedTensors) -> dict[str, Lazy]:
    """The tensors beside the model as the plain module names them, if PEFT wrapped that whole module."""
    found = sort_tensors(outside)
    if adapted := [module for modules in found.lora.values() for module in modules]:
        raise ModelError(
            f"The checkpoint has LoRA on {some(adapted)}, outside the model, and no adapter of the model can hold "
            "that. Use --raw to consolidate the tensors under their own names."
        )
    kept = found.plain | found.copies.get(UNNAMED, {}) | found.copies.get(adapter_name, {})
    for other in found.copies.keys() - {UNNAMED, adapter_name}:
        skipped.add(found.copies[other].values(), Skip(SkipReason.OTHER_ADAPTER, other))
    stored = {*found.plain.values(), *found.spare, *found.copies.get(UNNAMED, {}).values()}
    skip_spares(stored - set(kept.values()), list(kept.values()), skipped)
    return kept


def find_extras(match: ModelMatch, unexpected: dict[str, Lazy], outside: dict[str, Lazy], notes: Notes) -> Extras:
    """Name them as the innermost module that holds both them and the model does, so that no two share a name."""
    owner = match.prefix
    while not all(key.startswith(owner) for key in outside):
        owner = owner[: owner.rfind(".", 0, -1) + 1]
    model_prefix = match.prefix.removeprefix(owner)
    named = {model_prefix + name: tensor for name, tensor in unexpected.items()}
    named |= {key.removeprefix(owner): tensor for key, tensor in outside.items()}
    files: dict[str, dict[str, Lazy]] = {}
    for module, folder in match.architecture.chain.folders.items() if match.architecture.chain else ():
        trained = {name.partition(".")[2]: named.pop(name) for name in list(named) if name.startswith(f"{module}.")}
        if tensors := _module_weights(match, module, folder, trained, notes):
            files[f"{folder}/model.safetensors"] = tensors
    for name, tensor in named.items():
        stem = re.sub(r"[^\w-]", "_", name.partition(".")[0])[:100] or "_"
        files.setdefault(f"{EXTRA_FOLDER}{stem}.safetensors", {})[name] = tensor
    if named:
        notes.add(
            "warning",
            "extra-tensors",
            f"{some(named, 3)}: no place in {match.architecture.class_name}, so written under extra/",
        )
    if match.architecture.chain and (action := match.architecture.chain.assumed):
        notes.add(
            "warning" if named else "assumption",
            "pipeline-assumed",
            f"this was a SentenceTransformer, but no modules.json lists its modules, so the output will {action}, as "
            "the library does by default. If it had other modules, save it untrained and pass that folder as --base",
        )
    return Extras(files, model_prefix)


def _module_weights(
    match: ModelMatch, module: str, folder: str, trained: dict[str, Lazy], notes: Notes
) -> dict[str, Lazy]:
    """Those of one module of a pipeline. The base's file shows which it must have."""
    layout = next(pretrained_weights(match.base.repo / folder), None)
    start = layout.read().tensors if layout else {}
    if match.architecture.chain and match.architecture.chain.is_own and trained:
        return trained
    if wrong := [name for name, t in trained.items() if name not in start or start[name].shape != t.shape]:
        raise ModelError(
            f"{folder} of {match.base.name} has no place for the checkpoint's {some(f'{module}.{n}' for n in wrong)}. "
            "Save the pipeline as training built it, and pass that folder as --base."
        )
    if absent := [f"{module}.{name}" for name in start if name not in trained]:
        was_trained = any(name.endswith(tuple(absent)) for name in trained_names(match.checkpoint) or ())
        if was_trained or (trained and not match.options.frozen_from_base):
            raise ModelError(
                f"The checkpoint lacks {some(absent)}, of the pipeline's {folder}. If those were frozen and left out "
                "of the save, pass --frozen-from-base. Otherwise use another step."
            )
        notes.add(
            "assumption",
            "module-from-base",
            f"{folder} was not trained, since the checkpoint lacks {some(absent)}; the base's is used",
        )
    return start | trained
