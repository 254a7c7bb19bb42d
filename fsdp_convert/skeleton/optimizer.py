"""An optimizer's saved state, matched to the parameters of the rebuilt model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import OptimizerState, Parameter
from fsdp_convert.errors import CheckpointError
from fsdp_convert.findings import Notes
from fsdp_convert.skeleton.blueprint import Model
from fsdp_convert.skeleton.conversions import load_state
from fsdp_convert.skeleton.fit import translate
from fsdp_convert.skeleton.prefixes import model_prefixes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.skeleton.ties import alias_groups
from fsdp_convert.tensors.lazy import Cast, Lazy
from fsdp_convert.wording import some

Group = dict[str, Any]


@dataclass
class NamedState:
    state: dict[str, dict[str, Any]]  # parameter -> slot -> a lazy tensor or a plain value
    groups: list[Group]  # each with its parameters' names, in the model's order


def _refusal(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer's state cannot be reassembled: {reason}. Pass --weights-only to go on without it."
    )


def parameters_of(model: Model, skeleton: Skeleton) -> tuple[dict[str, Any], dict[str, str]]:
    """The parameters in order, each tied one once, and for every name the one under which it is listed."""
    listed = {name: name for name, _ in model.named_parameters(remove_duplicate=False)}
    order = {name: position for position, name in enumerate(listed)}
    outer = PEFT_PREFIX if skeleton.adapter else ""
    for group in alias_groups(skeleton.model):
        names = sorted((outer + name for name in group if outer + name in order), key=order.__getitem__)
        for name in names:
            tensor = skeleton.weights.get(name.removeprefix(outer))
            listed[name] = next(other for other in names if skeleton.weights.get(other.removeprefix(outer)) is tensor)
    parameters = {name: value for name, value in model.named_parameters() if listed[name] == name}
    return parameters, listed


def trainer_decays(model: Model) -> set[str]:
    from transformers import Trainer

    return set(Trainer.get_decay_parameter_names(None, model))


def _orders(model: Model, names: list[str], trainable: list[str], count: int) -> Iterator[list[list[str]]]:
    """The ways in which trainers fill an optimizer's groups."""
    for members in (trainable, names):
        if count == 1:
            yield [members]
        elif count == 2:
            norms = [f"{name}." for name, module in model.named_modules() if isinstance(module, torch.nn.LayerNorm)]
            older = {name for name in members if "bias" not in name and not name.startswith(tuple(norms))}
            for decays in (trainer_decays(model), older):
                yield [[name for name in members if name in decays], [name for name in members if name not in decays]]


def _name_positions(
    saved: OptimizerState, groups: list[Group], model: Model, parameters: dict[str, Any]
) -> dict[Parameter, str]:
    trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
    tensors, slots = saved.contents.tensors, saved.slots()
    for order in _orders(model, list(parameters), trainable, len(groups)):
        if [len(names) for names in order] == [len(group["params"]) for group in groups]:
            named = {key: name for group, names in zip(groups, order) for key, name in zip(group["params"], names)}
            shapes = (
                (tensors[key].shape, named.get(at))
                for at, own in slots.items()
                for key in own.values()
                if key in tensors
            )
            if all(name and _fits(shape, tuple(parameters[name].shape)) for shape, name in shapes):
                return named
    sizes = " + ".join(str(len(group["params"])) for group in groups)
    raise _refusal(
        f"it is kept by position, for {sizes} parameters, and no known order of the model's {len(parameters)} fits "
        "their shapes (FSDP1 keeps it flat, with no map)"
    )


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    """Whether a slot is a scalar, has its parameter's shape, or is a factor of it, as in Adafactor."""
    broadcasts = len(shape) == len(whole) and all(size in (1, full) for size, full in zip(shape, whole))
    return broadcasts or shape in ((), (1,), whole[:-1], whole[:-2] + whole[-1:])


def _refuse_quantized(saved: OptimizerState) -> None:
    for own in saved.slots().values():
        for slot, key in own.items():
            tensor = saved.contents.tensors.get(key)
            if slot.startswith(("qmap", "absmax")) or (tensor and tensor.numel > 1 and tensor.dtype.itemsize == 1):
                raise _refusal(f"{key} is 8-bit state, quantised in blocks that follow each rank's own shard")
            if key in saved.contents.divergent and tensor and tensor.shape:
                raise _refusal(f"{key} is each rank's own flat piece, with no map of where it belongs")


class _Names:
    """From the optimizer's names to the model's, through the same conversions as the weights."""

    def __init__(self, names: list[str], checkpoint: Checkpoint, skeleton: Skeleton, listed: dict[str, str]) -> None:
        self.model, self.listed, self.is_peft = skeleton.model, listed, skeleton.adapter is not None
        own = {
            key.removeprefix(skeleton.prefix): t
            for key, t in checkpoint.tensors.items()
            if key.startswith(skeleton.prefix)
        }
        self.prefix = next(iter(model_prefixes(names, [], {*own, *listed})), "")
        self.origins: dict[str, list[str]] = {}
        self.converted: set[str] = set()
        short = {name: name.removeprefix(self.prefix) for name in names}
        for name in (name for name in names if self.is_peft or short[name] not in own):
            spellings = (short[name], PEFT_PREFIX + short[name], f"{PEFT_PREFIX}{short[name]}.weight")
            if found := next((spelling for spelling in spellings if spelling in listed), None):
                self.origins[listed[found]] = [name]
        if not self.is_peft:
            marks: dict[Lazy, str] = {Cast(own[short[n]], own[short[n]].dtype): n for n in names if short[n] in own}
            for name, tensor in self.place({name: mark for mark, name in marks.items()}).items():
                self.origins[name] = [marks[node] for node in tensor.nodes() if node in marks]
                if tensor not in marks:
                    self.converted.add(name)
        if strangers := sorted(set(names) - {name for origins in self.origins.values() for name in origins}):
            raise _refusal(f"{some(strangers)} are no parameters of {skeleton.blueprint.class_name}")

    def place(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        short = {name.removeprefix(self.prefix): tensor for name, tensor in tensors.items()}
        placed = load_state(self.model, translate(short, self.model, 1)).tensors
        return {self.listed[name]: tensor for name, tensor in placed.items() if name in self.listed}


def name_state(
    saved: OptimizerState, checkpoint: Checkpoint, skeleton: Skeleton, model: Model, notes: Notes
) -> NamedState:
    """`model` is the skeleton's, with the adapter under its own name if there is one."""
    _refuse_quantized(saved)
    parameters, listed = parameters_of(model, skeleton)
    groups, slots, tensors = saved.groups(), saved.slots(), saved.contents.tensors
    members = list(dict.fromkeys([*(key for group in groups for key in group["params"]), *slots]))
    origins: dict[str, list[Any]]
    reshaped: dict[str, dict[str, Lazy]] = {}
    if any(isinstance(key, int) for key in members):
        origins = {name: [at] for at, name in _name_positions(saved, groups, model, parameters).items()}
        notes.add(
            "assumption",
            "the optimizer's state has no names; it is in the model's own order, which its shapes bear out",
        )
    else:
        names = _Names(list(map(str, members)), checkpoint, skeleton, listed)
        origins = names.origins
        for slot in {slot for own in slots.values() for slot in own} if names.converted else ():
            shaped = {
                str(n): tensors[own[slot]]
                for n, own in slots.items()
                if own.get(slot) in tensors and tensors[own[slot]].shape
            }
            for name, tensor in names.place(shaped).items():
                reshaped.setdefault(name, {})[slot] = tensor
        reshaped = {name: reshaped.get(name, {}) for name in names.converted}
    state: dict[str, dict[str, Any]] = {}
    for name in (name for name in parameters if any(origin in slots for origin in origins.get(name, ()))):
        own = slots[next(origin for origin in origins[name] if origin in slots)]
        state[name] = {slot: tensors[key] if key in tensors else saved.value(key) for slot, key in own.items()}
        for slot, value in state[name].items():
            if isinstance(value, Lazy) and value.shape:
                if name in reshaped and slot not in reshaped[name]:
                    raise _refusal(f"{own[slot]} does not convert to the layout that {name} has now")
                state[name][slot] = value = reshaped.get(name, {}).get(slot, value)
                if not _fits(value.shape, tuple(parameters[name].shape)):
                    raise _refusal(
                        f"{own[slot]} is {list(value.shape)}, and its parameter is {list(parameters[name].shape)}"
                    )
    named_groups = []
    for group in groups:
        position = {key: index for index, key in enumerate(group["params"])}
        own_names = [name for name in parameters if name in origins and origins[name][0] in position]
        if own_names != sorted(own_names, key=lambda name: position[origins[name][0]]):
            notes.add("note", "the optimizer's parameters are put in the model's order; build its groups in that order")
        named_groups.append(
            {key: value for key, value in group.items() if key != "param_names"} | {"params": own_names}
        )
    return NamedState(state, named_groups)


def as_trainer_groups(named: NamedState, model: Model, notes: Notes) -> list[Group]:
    """Trainer builds two groups by its own rule, and refuses saved ones of other sizes."""
    groups = [group for group in named.groups if group["params"]] or named.groups
    settings = [
        {key: value for key, value in group.items() if key not in ("params", "weight_decay")} for group in groups
    ]
    if len(groups) > 2 or repr(sorted(settings[0].items())) != repr(sorted(settings[-1].items())):
        notes.add("warning", "the optimizer's groups are not Trainer's own: pass it an optimizer with the same groups")
        return named.groups
    order = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    members, decays = {name for group in groups for name in group["params"]}, trainer_decays(model)
    by_decay = sorted(groups, key=lambda group: -group.get("weight_decay", 0))
    result: list[Group] = [
        by_decay[0] | {"params": [name for name in order if name in members and name in decays]},
        by_decay[-1]
        | {"weight_decay": 0.0, "params": [name for name in order if name in members and name not in decays]},
    ]
    before = {name: group.get("weight_decay", 0) for group in groups for name in group["params"]}
    if moved := [name for group in result for name in group["params"] if before[name] != group.get("weight_decay", 0)]:
        notes.add(
            "warning",
            f"weight decay changes for {some(moved, 2)}, because this version of Trainer groups them otherwise",
        )
    return result
