"""Trained tensors that lie outside the model, such as a value head or the rest of a user's own module."""

import re
from dataclasses import dataclass, field

from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.fit import Fit
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Extras:
    files: dict[str, dict[str, Lazy]] = field(default_factory=dict)  # each file of the output, with its tensors
    model_path: str = ""  # where the module that holds them keeps the model, such as `backbone`

    def tensors(self) -> list[Lazy]:
        return [tensor for tensors in self.files.values() for tensor in tensors.values()]


def find_extras(fit: Fit, strays: dict[str, Lazy], outside: dict[str, Lazy], notes: Notes) -> Extras:
    """Name them as the innermost module that holds both them and the model does, so that no two share a name.

    They go in a folder of their own, because some loaders read every safetensors file beside the config.
    """
    owner = fit.prefix
    while not all(key.startswith(owner) for key in outside):
        owner = owner[: owner.rfind(".", 0, -1) + 1]
    model_path = fit.prefix.removeprefix(owner)
    named = {model_path + name: tensor for name, tensor in strays.items()}
    named |= {key.removeprefix(owner): tensor for key, tensor in outside.items()}
    files: dict[str, dict[str, Lazy]] = {}
    for name, tensor in named.items():
        stem = re.sub(r"[^\w-]", "_", name.partition(".")[0])[:100] or "_"
        files.setdefault(f"extra/{stem}.safetensors", {})[name] = tensor
    if named:
        notes.add("warning", f"{some(named, 3)}: no place in {fit.architecture.class_name}, so written under extra/")
    return Extras(files, model_path.removesuffix("."))
