"""A LoRA config worked out from the adapter's tensors."""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from fsdp_convert.checkpoint.adapters import Parts, plain_name
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.libraries.peft.model import takes_inputs_first
from fsdp_convert.libraries.releases import may_need_newer

_LAYERS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.modules.conv._ConvNd, Conv1D)
_FUSED_HALVES = (("gate_proj", "up_proj"), ("w1", "w3"))


def shortest_suffixes(wanted: Collection[str], everything: Collection[str], least: int = 1) -> list[str]:
    """Short name endings that, as PEFT matches them, pick out exactly the wanted names."""

    def suffixes(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[-count:]) for count in range(min(least, len(parts)), len(parts) + 1)]

    taken = {suffix for name in everything if name not in wanted for suffix in suffixes(name)}
    free = ((name, [end for end in suffixes(name) if end not in taken and not end.isdigit()]) for name in wanted)
    return sorted({ends[0] if ends else name for name, ends in free})


def as_patterns(values: Mapping[str, float], everything: Collection[str]) -> dict[str, float]:
    """A `rank_pattern` or an `alpha_pattern` that gives these names their values, and matches no others."""
    return {
        re.escape(suffix): value
        for value in sorted(set(values.values()))
        for suffix in shortest_suffixes({name for name in values if values[name] == value}, everything)
    }


def rank_of(parts: Parts) -> int:
    return next(tensor.shape[0] for part, tensor in parts.items() if part.removesuffix(".weight").endswith("_A"))


def _parameter_ranks(name: str, module: Any, nested: list[Parts]) -> dict[str, int]:
    """The keys omit which parameter each adapter is for. They nest in the parameters' order, the first innermost."""

    def fits(parameter: torch.Tensor, parts: Parts) -> bool:
        sides = (parts["lora_B.weight"].shape[0], parts["lora_A.weight"].shape[1])
        is_flipped = parameter.ndim == 3 and takes_inputs_first(module)
        return parameter.ndim in (2, 3) and tuple(parameter.shape[-2:]) == (sides[::-1] if is_flipped else sides)

    choices = itertools.combinations(module.named_parameters(recurse=False), len(nested))
    fitting = [choice for choice in choices if all(fits(item[1], parts) for item, parts in zip(choice, nested))]
    if len(fitting) != 1:
        raise ModelError(
            f"The adapter on {name} fits {len(fitting)} choices of that module's parameters, and its keys do not "
            f"say which. Pass --adapter-config, and check --base.{may_need_newer('peft')}"
        )
    return {
        f"{name}.{key}": rank_of(parts) // (parameter.shape[0] if parameter.ndim == 3 else 1)
        for (key, parameter), parts in zip(fitting[0], nested)
    }


def whole_modules(model: torch.nn.Module, names: Collection[str], adapted: Collection[str]) -> set[str]:
    """The largest modules whose tensors are all among `names`, and which hold no adapter."""
    state = list(model.state_dict())
    owners = Counter(owner for key in state for owner in _owners(key))
    held = Counter(owner for key in state if key in names for owner in _owners(key))
    blocked = {owner for module in adapted for owner in _owners(f"{module}.")}
    containers = (torch.nn.ModuleList, torch.nn.ModuleDict)

    def is_whole(owner: str) -> bool:
        complete = held[owner] == owners[owner] and owner not in blocked
        return complete and not isinstance(model.get_submodule(owner), containers)

    return {found for key in names if (found := next(filter(is_whole, _owners(key)), None))}


def _owners(key: str) -> list[str]:
    return [key[: match.start()] for match in re.finditer(r"\.", key)]


def _ranks(model: torch.nn.Module, modules: dict[str, Parts]) -> tuple[dict[str, int], dict[str, int]]:
    """The rank on each adapted layer, and on each parameter that is adapted without its module."""
    known = dict(model.named_modules(remove_duplicate=False))
    nests: dict[str, list[Parts]] = {}
    for module in sorted(modules, key=len, reverse=True):
        nests.setdefault(plain_name(module), []).append(modules[module])
    layers: dict[str, int] = {}
    parameters: dict[str, int] = {}
    for name, nested in nests.items():
        if name in known and not isinstance(known[name], _LAYERS):
            parameters |= _parameter_ranks(name, known[name], nested)
        else:
            layers[name] = rank_of(nested[0])
    return layers, parameters


def _bias_mode(model: torch.nn.Module, layers: Collection[str], trained: set[str]) -> str:
    if trained <= {f"{name}.bias" for name in layers}:
        return "lora_only" if trained else "none"
    total = sum(name.endswith("bias") for name, _ in model.named_parameters())
    return "all" if 2 * len(trained) >= total else "none"  # a few were unfrozen by hand


def _targets(
    model: torch.nn.Module, layers: dict[str, int], parameters: dict[str, int], r: int
) -> Iterator[dict[str, Any]]:
    """Ways to name what is adapted, the tersest first. PEFT widens some short names on MoE models."""
    ranks, known = layers | parameters, dict(model.named_modules(remove_duplicate=False))
    fields: dict[str, Any] = {"rank_pattern": as_patterns({name: n for name, n in ranks.items() if n != r}, ranks)}
    if parameters:
        fields["target_parameters"] = shortest_suffixes(parameters, [name for name, _ in model.named_parameters()], 2)
    # An expert of transformers 4 is no module any more. PEFT converts such targets by their last name.
    legacy = {name.rpartition(".")[2] for name in layers if name not in known}
    for least in (1, 2, sys.maxsize):
        targets = shortest_suffixes([name for name in layers if name in known], known, least)
        yield fields | {"target_modules": sorted({*targets, *legacy})}


def inferred_configs(
    architecture: Architecture, modules: dict[str, Parts], copied: set[str], biases: set[str]
) -> Iterator[dict[str, Any]]:
    """Configs without an alpha, the likeliest first. Only PEFT's loader can tell which of them fit."""
    model = architecture.module
    known, (layers, parameters) = dict(model.named_modules(remove_duplicate=False)), _ranks(model, modules)
    unfused = {name: rank for name, rank in parameters.items() if not name.endswith(".gate_up_proj")}
    r = Counter(((layers | unfused) or parameters).values()).most_common(1)[0][0]
    parts = {part for module in modules.values() for part in module}
    config = {
        "peft_type": "LORA",
        "task_type": architecture.task_type,
        "r": r,
        "lora_dropout": 0.0,
        "bias": _bias_mode(model, layers, biases),
        "fan_in_fan_out": any(isinstance(known.get(name), Conv1D) for name in layers) and not parameters,
        "modules_to_save": shortest_suffixes(copied, known) or None,
        "use_rslora": False,
        "use_dora": "lora_magnitude_vector" in parts,
    } | ({"lora_bias": True} if "lora_B.bias" in parts else {})
    # Asked for both halves of a fused expert weight, as by "all-linear", PEFT doubles its rank and also its alpha.
    # Naming the halves again has it do the same, with whatever alpha the config comes to hold.
    if {rank for name, rank in parameters.items() if name not in unfused} == {2 * r}:
        for halves, fields in itertools.product(_FUSED_HALVES, _targets(model, layers, unfused, r)):
            yield config | fields | {"target_modules": sorted({*fields["target_modules"], *halves})}
    for fields in _targets(model, layers, parameters, r):
        yield config | fields
