"""LoRA on fused experts, rewritten as plain factors for each expert's own modules."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from peft.tuners import lora

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, plain_name
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture, Json
from fsdp_convert.libraries.peft.configs import as_patterns, shortest_suffixes
from fsdp_convert.libraries.peft.merge import expert_factors
from fsdp_convert.libraries.peft.model import PeftError, PeftModel, load_adapter, wrap
from fsdp_convert.libraries.releases import may_need_newer
from fsdp_convert.libraries.state import LoadResult
from fsdp_convert.tensors.computed import Materialised
from fsdp_convert.tensors.lazy import InMemory, Lazy
from fsdp_convert.tensors.views import select

_EXPERT = re.compile(r".*\.(\d+)\.\w+\.weight")
_FACTORS = ("lora_A.weight", "lora_B.weight")


class _Size(NamedTuple):
    rank: int
    scale: float


def fused_layers(model: PeftModel, tensors: dict[str, Lazy]) -> dict[str, Any]:
    """PEFT's layers on fused experts by their paths, unless the file has factors for each expert already."""
    return {
        path: layer
        for path, layer in model.named_modules()
        if getattr(layer, "num_experts", 1) > 1 and f"{path}.{_FACTORS[0]}" in tensors
    }


def split_experts(
    architecture: Architecture, model: PeftModel, config: Json, tensors: dict[str, Lazy]
) -> tuple[Json, dict[str, Lazy], PeftModel]:
    """The config and tensors with the same update, and the model that PEFT loads them into by fusing them again."""
    sizes, tensors = _sizes(model), dict(tensors)
    factors = {}
    for path, layer in fused_layers(model, tensors).items():
        down, up = (tensors.pop(f"{path}.{part}") for part in _FACTORS)
        factors[_target(path, layer)] = expert_factors(down, up, layer.num_experts)
    for name, sibling in _unadapted(architecture, factors).items():
        (experts, rows, columns), rank = architecture.shapes[name], sizes[sibling].rank
        zero = torch.zeros((), dtype=factors[sibling][0].dtype)
        factors[name] = InMemory(zero.expand(experts, rank, columns)), InMemory(zero.expand(experts, rows, rank))
        sizes[name] = sizes[sibling]
    modules: dict[str, list[str]] = {}
    for name, (down, up) in factors.items():
        for module, parts in _for_each_expert(architecture, name, down, up):
            tensors |= _named(module, parts)
            modules.setdefault(name, []).append(module)
    for name in [name for name in sizes if name.endswith(".weight")]:  # a router, which servers know by its disk name
        parts = tuple(tensors.pop(f"{PEFT_PREFIX}{name.removesuffix('weight')}{part}") for part in _FACTORS)
        on_disk = next(iter(architecture.name_for_disk({name: parts[1]}, LoadResult()))).removesuffix(".weight")
        modules[name] = [on_disk]
        tensors |= _named(on_disk, parts)

    for candidate in _configs(architecture, config, sizes, modules):
        try:
            split = wrap(architecture.build(), candidate)
            faults = load_adapter(split, tensors).faults()
        except PeftError as error:
            faults = [error.fault]
        if not faults and all(math.isclose(size.scale, sizes[name].scale) for name, size in _sizes(split).items()):
            return candidate, tensors, split
    raise ModelError(
        f"--split-experts cannot be verified for {architecture.class_name}, since PEFT does not load the result as "
        f"the same adapter ({'; '.join(faults) or 'its scales differ'}). Use --merge.{may_need_newer('peft')}"
    )


def _named(module: str, factors: tuple[Lazy, ...]) -> dict[str, Lazy]:
    return {f"{PEFT_PREFIX}{module}.{part}": factor for part, factor in zip(_FACTORS, factors)}


def _target(path: str, layer: Any) -> str:
    """The module that a layer adapts, or the parameter if it adapts that alone."""
    module = plain_name(path.removeprefix(PEFT_PREFIX))
    return f"{module}.{layer.parameter_name}" if hasattr(layer, "parameter_name") else module


def _sizes(model: PeftModel) -> dict[str, _Size]:
    layers = ((path, layer) for path, layer in model.named_modules() if isinstance(layer, lora.LoraLayer))
    return {_target(path, layer): _Size(layer.r["default"], layer.scaling["default"]) for path, layer in layers}


def _unadapted(architecture: Architecture, adapted: dict[str, Any]) -> dict[str, str]:
    """The experts' other fused weights, each with an adapted one. Loaders want factors for all of an expert."""
    by_module = {name.rpartition(".")[0]: name for name in adapted}
    fused = (name for name, shape in architecture.shapes.items() if len(shape) == 3 and name not in adapted)
    return {name: by_module[module] for name in fused if (module := name.rpartition(".")[0]) in by_module}


def _for_each_expert(
    architecture: Architecture, name: str, down: Lazy, up: Lazy
) -> Iterator[tuple[str, tuple[Lazy, ...]]]:
    """B has the weight's rows, so the library splits it as it would the weight. An expert's pieces share its A."""
    # An expert's columns lie all over the stored B, which would be read once for each expert if it were not held.
    held = Materialised("aten.alias.default", ((up,), {}), 0, up.shape, up.dtype)
    for key, piece in architecture.name_for_disk({name: held}, LoadResult()).items():
        if not (expert := _EXPERT.fullmatch(key)) or piece.shape[1:] != up.shape[2:]:
            raise ModelError(
                f"--split-experts needs a model with a module for each expert, and {architecture.class_name} keeps "
                f"{name} fused in its files too. Drop the flag."
            )
        yield key.removesuffix(".weight"), (select(down, 0, int(expert[1])), piece)


def _configs(
    architecture: Architecture, config: Json, sizes: dict[str, _Size], modules: dict[str, list[str]]
) -> Iterator[Json]:
    """Ways to name the experts' modules, the tersest first. `modules` has those of each parameter on disk."""
    fused = {name: own for name, own in modules.items() if len(own) > 1}
    usual = sizes[max(fused, key=lambda name: len(fused[name]))]  # PEFT gives joined modules the config's rank
    ranks, alphas = dict[str, int](), dict[str, float]()
    for name, size in sizes.items():
        joined = len(fused[name]) // architecture.shapes[name][0] if name in fused else 1
        if size != usual:  # servers look a pattern up by the expert's module, and PEFT by the fused weight
            own = dict.fromkeys(modules.get(name, ()), size.rank) | {name: joined * size.rank}
            ranks |= own
            alphas |= {target: _number(rank * size.scale) for target, rank in own.items()}
    everything = {*sizes, *(module for own in modules.values() for module in own)}
    layers = [name for name in sizes if name in architecture.modules]
    parameters = sizes.keys() - layers - fused.keys()
    config = config | {
        "r": usual.rank,
        "lora_alpha": _number(usual.rank * usual.scale),
        "use_rslora": False,  # the alphas include it, since PEFT would apply it to the doubled rank of joined modules
        "rank_pattern": as_patterns({name: rank for name, rank in ranks.items() if rank != usual.rank}, everything),
        "alpha_pattern": as_patterns(alphas, everything),
        "target_parameters": shortest_suffixes(parameters, architecture.parameters, 2) or None,
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    }
    in_full = {f"{name.rpartition('.')[0]}.{module.rpartition('.')[2]}" for name in fused for module in fused[name]}
    terse = {*shortest_suffixes(layers, architecture.modules), *(name.rpartition(".")[2] for name in in_full)}
    yield config | {"target_modules": sorted(terse)}
    yield config | {"target_modules": sorted({*layers, *in_full})}


def _number(value: float) -> float:
    return round(value) if math.isclose(value, round(value)) else value
