"""An optimizer's saved state, matched to the parameters of the rebuilt model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fsdp_convert.checkpoint.optimizer import Group, OptimizerState, Parameter, recorded_names, refusal
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.resume.parameters import Parameters, Spellings
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored

Slots = dict[str, Any]  # each a lazy tensor or a plain value
Names = dict[Parameter, str]


@dataclass(frozen=True)
class MatchedState:
    state: dict[Parameter, Slots]
    groups: list[Group]
    has_names: bool = True  # or else positions, as they were saved

    @property
    def step(self) -> int:
        """How many updates were made, as far as the optimizer counts them."""
        return int(max(map(_step, self.state.values()), default=0))


def match_state(saved: OptimizerState, spellings: Spellings, notes: Notes) -> MatchedState:
    """Give the state of each saved parameter to the parameter that holds its values now."""
    parameters, checkpoint = spellings.parameters, spellings.parameters.skeleton.checkpoint
    _refuse_pieces(saved)
    tensors, groups = saved.contents.tensors, saved.groups()
    state = {
        at: {slot: tensors[key] if key in tensors else saved.value(key) for slot, key in own.items()}
        for at, own in saved.slots().items()
    }
    members = dict.fromkeys(at for group in groups for at in group["params"])
    if outside := [at for at in state if at not in members]:
        raise refusal(f"none of its parameter groups holds {some(outside)}")
    has_names = all(isinstance(at, str) for at in members)
    names = {at: str(at) for at in members} if has_names else recorded_names(groups)
    if names is not None:
        prefix = spellings.prefix_of(list(names.values()))
        names = {at: name.removeprefix(prefix) for at, name in names.items()}
    elif not parameters.is_raw and (names := infer_names(saved, groups, spellings, checkpoint.contents.keeps_order)):
        notes.add(
            "assumption",
            "optimizer-by-position",
            "the optimizer's state has no names; it is in the model's order, as its shapes bear out",
        )
    else:
        _refuse_other_shapes(saved, len(members), parameters)
        return MatchedState(state, groups, has_names=False)
    return MatchedState(
        _place_state({names[at]: slots for at, slots in state.items()}, spellings, notes),
        _place_groups(groups, names, spellings, notes),
    )


def _refuse_pieces(saved: OptimizerState) -> None:
    for own in saved.slots().values():
        for slot, key in own.items():
            tensor = saved.contents.tensors.get(key)
            if re.search("qmap|absmax", slot) or (tensor and tensor.numel > 1 and tensor.dtype.itemsize == 1):
                raise refusal(f"{key} is 8-bit state, quantised in blocks that follow each rank's own shard")
            is_piece = isinstance(tensor, Stored) and tensor.shape and tensor.differing_replicas()
            if is_piece or key in saved.contents.ragged:
                raise refusal(f"{key} is each rank's own piece, with no map of where it belongs")


def _refuse_other_shapes(saved: OptimizerState, count: int, parameters: Parameters) -> None:
    """State in an unknown order can still go back to the script that saved it, if it is this model's and whole."""
    if count > len(parameters.shapes):
        raise refusal(f"it is kept by position for {count} parameters, and the model has {len(parameters.shapes)}")
    shapes = set(parameters.shapes.values())
    for at, shape in slot_shapes(saved):
        if not any(fits(shape, whole) for whole in shapes):
            raise refusal(
                f"the state at position {at} is {list(shape)}, which fits no parameter: it is flat, with no map"
            )


def _place_state(state: dict[str, Slots], spellings: Spellings, notes: Notes) -> dict[Parameter, Slots]:
    """From the names in training to the parameters now."""
    parameters = spellings.parameters
    hint = "" if parameters.is_raw else " (for a module of your own around it, pass --raw)"
    if strangers := [name for name in state if not spellings.targets(name)]:
        raise refusal(
            f"{parameters.skeleton.architecture.class_name or 'the checkpoint'} has no parameter for {some(strangers)}"
            + hint
        )
    loaded = {spellings.targets(name)[0]: slots for name, slots in state.items() if name not in spellings.converted}
    if spellings.converted.intersection(state):
        loaded |= _convert(state, spellings, notes)
    for name, slots in loaded.items():
        for slot, value in slots.items():
            if isinstance(value, Lazy) and not fits(value.shape, whole := parameters.shapes[name]):
                raise refusal(f"{slot} of {name} is {list(value.shape)}, and its parameter is {list(whole)}")
    return {name: loaded[name] for name in parameters.shapes if name in loaded}


def _convert(state: dict[str, Slots], spellings: Spellings, notes: Notes) -> dict[str, Slots]:
    """The state of weights that were fused, split or permuted since. Moments go the way that their weights went."""
    moments: dict[str, dict[str, Lazy]] = {}
    origins: dict[str, list[str]] = {}
    for name in sorted(spellings.converted):
        for target in spellings.targets(name):
            origins.setdefault(target, []).append(name)
        for slot, value in state.get(name, {}).items():
            if _is_moment(value):
                if value.shape != spellings.weights[name].shape:
                    raise refusal(f"{slot} of {name} is factored, and its weight is laid out otherwise now")
                moments.setdefault(slot, {})[name] = value
    # Among the weights, a few moments are recognised as the weights were.
    loaded = {slot: spellings.place(spellings.weights | own) for slot, own in moments.items()}
    result = {}
    for target, names in origins.items():
        pieces = [state.get(name, {}) for name in names]
        latest = max(pieces, key=lambda slots: (len(slots), _step(slots)))
        if lacking := [name for name, slots in zip(names, pieces) if slots.keys() != latest.keys()]:
            raise refusal(f"{target} is one tensor now, and its part {lacking[0]} lacks the state that others have")
        if any(_step(slots) != _step(latest) for slots in pieces):
            notes.add(
                "warning",
                "tied-step-counts",
                "parameters that are one tensor now had different step counts; the highest is kept",
            )
        if latest:
            result[target] = {slot: loaded[slot][target] if _is_moment(own) else own for slot, own in latest.items()}
    return result


def _is_moment(value: Any) -> bool:
    return isinstance(value, Lazy) and value.numel > 1


def _step(slots: Slots) -> float:
    step = slots.get("step", 0)
    return float(step.read() if isinstance(step, Lazy) else step)


def _place_groups(groups: list[Group], names: Names, spellings: Spellings, notes: Notes) -> list[Group]:
    loaded: list[Group] = []
    taken: set[str] = set()
    for group in groups:
        own = [names[at] for at in group["params"]]
        if strangers := [name for name in own if not spellings.targets(name)]:
            notes.add(
                "note",
                "optimizer-entries-dropped",
                f"left out of the optimizer, having no state and no place in the model: {some(strangers, 2)}",
            )
        members = dict.fromkeys(target for name in own for target in spellings.targets(name) if target not in taken)
        order = list(members) if _is_own_order(own, list(members), spellings) else list(spellings.parameters.shapes)
        settings = {key: value for key, value in group.items() if key != "param_names"}
        loaded.append(settings | {"params": [name for name in order if name in members]})
        taken.update(members)
    return loaded


def _is_own_order(saved: list[str], members: list[str], spellings: Spellings) -> bool:
    """True if the training script ordered this group itself.

    False if it used `named_parameters()`, whose order depends on the transformers version.
    """
    if spellings.parameters.is_raw:
        return True
    wanted, present = set(saved), set(members)
    in_checkpoint = [name for name in spellings.saved_order() if name in wanted]
    in_model = [name for name in spellings.parameters.shapes if name in present]
    in_flat_units = sorted(in_model, key=lambda name: bool(re.search(r"\.\d+\.", name)))  # FSDP1's root comes first
    return saved != in_checkpoint and members != in_flat_units and not spellings.converted & wanted


def regrouped(groups: list[Group], wanted: list[list[str]], notes: Notes) -> list[Group] | None:
    """The groups that a trainer builds by its own rule, since it refuses saved ones of other sizes.

    Only the first of `wanted` has weight decay. None if the saved groups differ in more than that.
    """
    filled = [group for group in groups if group["params"]] or groups
    settings = {repr(sorted((group | {"params": None, "weight_decay": None}).items())) for group in filled}
    if len(settings) > 1 or len({group.get("weight_decay") for group in filled} - {0, None}) > 1:
        return None
    decaying = max(filled, key=lambda group: group.get("weight_decay") or 0)
    result: list[Group] = [decaying | {"params": wanted[0]}]
    result += [decaying | {"params": names, "weight_decay": 0.0} for names in wanted[1:]]
    before = _decays(filled)
    if moved := [name for name, decay in _decays(result).items() if decay != before.get(name, decay)]:
        notes.add(
            "warning",
            "weight-decay-changes",
            f"weight decay changes for {some(moved, 2)}: the trainer that goes on groups them otherwise",
        )
    return result


def _decays(groups: list[Group]) -> dict[str, float]:
    return {name: group.get("weight_decay") or 0 for group in groups for name in group["params"]}


def fits(shape: Shape, whole: Shape) -> bool:
    """Whether a slot is a scalar, has its parameter's shape, or is a factor of it, as in Adafactor."""
    broadcasts = len(shape) == len(whole) and all(size in (1, full) for size, full in zip(shape, whole))
    return broadcasts or shape in ((), (1,), whole[:-1], whole[:-2] + whole[-1:])


def slot_shapes(saved: OptimizerState) -> list[tuple[Parameter, Shape]]:
    tensors = saved.contents.tensors
    return [(at, tensors[key].shape) for at, own in saved.slots().items() for key in own.values() if key in tensors]


def infer_names(saved: OptimizerState, groups: list[Group], spellings: Spellings, is_ordered: bool) -> Names | None:
    """The names that one known order gives, if it alone fits the groups' sizes and every shape.

    Shapes cannot tell a query from a key, and versions of transformers order some models differently. So where the
    checkpoint's keys are in the order of the model that saved them (`is_ordered`), that order comes first.
    """
    parameters, slots = spellings.parameters, slot_shapes(saved)
    saved_order = {name: spellings.weights[name].shape for name in spellings.saved_order()} if is_ordered else {}
    trainable = {name: parameters.shapes[name] for name in parameters.trainable}
    for shapes in (saved_order, trainable, parameters.shapes):
        fitting: list[Names] = []
        for grouping in _groupings(list(shapes), len(groups), spellings):
            if [len(names) for names in grouping] == [len(group["params"]) for group in groups]:
                named = {at: name for group, own in zip(groups, grouping) for at, name in zip(group["params"], own)}
                if all(at in named and fits(shape, shapes[named[at]]) for at, shape in slots):
                    fitting.append(named)
        if fitting:
            return fitting[0] if all(named == fitting[0] for named in fitting) else None
    return None


def _groupings(names: list[str], count: int, spellings: Spellings) -> Iterator[list[list[str]]]:
    """One group of everything, or Trainer's two by its present rule and by its older one."""
    if count == 1:
        yield [names]
    elif count == 2:
        parameters = spellings.parameters
        modules = parameters.model.named_modules()
        norms = tuple(f"{name}." for name, module in modules if isinstance(module, torch.nn.LayerNorm))
        older = {name for name in parameters.shapes if "bias" not in name and not name.startswith(norms)}
        for decayed in (parameters.decayed, older):
            first = {name for name in names if decayed.intersection(spellings.targets(name))}
            yield [[name for name in names if name in first], [name for name in names if name not in first]]
