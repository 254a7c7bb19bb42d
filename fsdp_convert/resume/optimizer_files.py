"""The optimizer's and the scheduler's state, in the form that a resume loads."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import Group, nested, read_optimizer, refusal
from fsdp_convert.checkpoint.trainers import ACCELERATE, TRANSFORMERS_TRAINER, VERL, Trainer
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import Archive, plain
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import parsing
from fsdp_convert.formats.torch_files import read_torch_files
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.resume.matching import MatchedState, Slots, match_state, regrouped
from fsdp_convert.resume.parameters import Parameters, Spellings
from fsdp_convert.tensors.lazy import InMemory, Lazy

GROUPS_FILE = "parameter_groups.json"  # the names behind the optimizer's positions
_ONE_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs")
_ZERO_AT_FIRST = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "square_avg", "momentum_buffer"}
_SHARED_FILE = re.compile(r"extra_state_.*_rank_0\.pt|meta\.pt")  # verl's, and Lightning's


@dataclass(frozen=True)
class Loader:
    """What will load the output."""

    target: str
    trainer: Trainer

    @property
    def is_trainer(self) -> bool:
        return self.trainer is TRANSFORMERS_TRAINER

    @property
    def loads_by_name(self) -> bool:
        return self.target in ("fsdp", "dcp")


@dataclass(frozen=True)
class OptimizerPlan:
    state: dict[str, Any]  # its state dict
    labels: dict[Lazy, str]  # of the tensors in that
    schedule: dict[str, Any] | None
    entry: dict[str, Any]  # a scheduler's state that enters any schedule at the step
    step: int
    names: list[list[str]] | None  # of each group's members, unless their order is unknown
    is_default: bool  # whether the loader's usual optimizer has these groups, given the same frozen parameters


def plan_optimizer(spellings: Spellings, loader: Loader) -> OptimizerPlan:
    parameters = spellings.parameters
    checkpoint, notes = parameters.skeleton.checkpoint, parameters.skeleton.notes
    if (saved := read_optimizer(checkpoint)) is None:
        raise CheckpointError(
            f"{checkpoint.place} holds no optimizer state. Copy its optimizer files beside the model's, or pass "
            "--weights-only to go on with a fresh optimizer."
        )
    matched = match_state(saved, spellings, notes)
    groups, is_default = _groups(matched, parameters, loader, notes)
    step = _step(checkpoint, matched.step)
    entry = _entry(step, groups)
    labels = {
        value: f"{slot} of {name}"
        for name, slots in matched.state.items()
        for slot, value in slots.items()
        if isinstance(value, Lazy)
    }
    return OptimizerPlan(
        _state_dict(matched, groups, parameters, loader),
        labels,
        _schedule(checkpoint, entry, len(groups), loader, notes),
        entry,
        step,
        [group["params"] for group in groups] if matched.has_names else None,
        is_default,
    )


def _step(checkpoint: Checkpoint, updates: int) -> int:
    """The trainer's own count, or else the optimizer's: the number in a script's name may count epochs or saves."""
    is_trainers = "global_step" in checkpoint.sidecars.trainer_state or checkpoint.name.startswith("global_step")
    named = checkpoint.step or 0
    return named if is_trainers else max(named, updates)  # an optimizer does not count the updates that it skipped


def _groups(matched: MatchedState, parameters: Parameters, loader: Loader, notes: Notes) -> tuple[list[Group], bool]:
    if loader.trainer is VERL and parameters.skeleton.checkpoint.trainer is VERL:
        return matched.groups, True
    if not matched.has_names:
        if loader.loads_by_name or loader.trainer is VERL:
            raise refusal(
                f"--for {loader.target} needs its names, and it is kept in an order that only its script knows"
            )
        notes.add(
            "warning",
            "optimizer-order-unknown",
            "the optimizer's state has no names and no known order, so its positions are kept as they are: "
            "build the optimizer exactly as the training script did",
        )
        return matched.groups, True
    if parameters.is_raw:  # no class shows the order that the loader will choose, so the groups are built by name
        return matched.groups, False
    if loader.trainer is ACCELERATE:
        return matched.groups, [group["params"] for group in matched.groups] == [parameters.trainable]
    if loader.is_trainer:
        saved = {name for group in matched.groups for name in group["params"]}
        members = [name for name in parameters.trainable if name in saved]
        decayed = [name for name in members if name in parameters.decayed]
        wanted = [decayed, [name for name in members if name not in parameters.decayed]]
    else:
        wanted = [list(parameters.shapes)]  # verl's one group holds the frozen parameters too
    if groups := regrouped(matched.groups, wanted, notes):
        return groups, True
    notes.add(
        "warning",
        "optimizer-groups-differ",
        f"the optimizer's groups are not {loader.trainer.name}'s own: pass it an optimizer with the same groups",
    )
    return matched.groups, False


def _state_dict(matched: MatchedState, groups: list[Group], parameters: Parameters, loader: Loader) -> dict[str, Any]:
    members = [name for group in groups for name in group["params"]]
    if dropped := matched.state.keys() - set(members):
        raise refusal(f"{some(sorted(map(str, dropped)))} was trained, and is frozen in the model that Trainer gets")
    keys = {name: name if loader.loads_by_name else position for position, name in enumerate(members)}
    # FSDP2 refuses a file that omits a parameter which never had a gradient, and takes an empty entry.
    state = {name: matched.state.get(name, {}) for name in members if loader.loads_by_name or name in matched.state}
    if loader.target == "dcp":  # `dcp.load` wants every key that the new optimizer has after one step
        usual = max(state.values(), key=len, default={})
        state |= {name: _unstepped(usual, name, parameters) for name in parameters.trainable if state.get(name) == {}}
        groups = [_default_settings(group, usual) | group for group in groups]
    return {
        "state": {keys[name]: nested(slots) for name, slots in state.items()},
        "param_groups": [group | {"params": [keys[name] for name in group["params"]]} for group in groups],
    }


def _unstepped(usual: Slots, name: str, parameters: Parameters) -> Slots:
    """The state with which a parameter that never had a gradient would start, where that is known."""
    if not usual.keys() <= _ZERO_AT_FIRST:
        return {}
    slots: Slots = dict.fromkeys(usual, 0)
    for slot, value in usual.items():
        if isinstance(value, Lazy):
            shape = value.shape if slot == "step" else parameters.shapes[name]
            slots[slot] = InMemory(torch.zeros((), dtype=value.dtype).expand(shape))
    return slots


def _default_settings(group: Group, slots: Slots) -> Group:
    """DeepSpeed's Adam and older versions of torch's have fewer settings, and some scripts have no scheduler."""
    settings = {"initial_lr": group.get("lr"), "param_names": group["params"]}
    if "exp_avg_sq" in slots:
        arguments = inspect.signature(torch.optim.Adam).parameters
        settings |= {name: argument.default for name, argument in arguments.items() if name != "params"}
    return settings


def _entry(step: int, groups: list[Group]) -> dict[str, Any]:
    """Only torch's schedulers record the peak rate. Where none did, the new one keeps that of its arguments."""
    peaks = [group.get("initial_lr") for group in groups]
    return ({} if None in peaks else {"base_lrs": peaks}) | {
        "_last_lr": [group.get("lr") for group in groups],
        "lr_lambdas": [None] * len(groups),
        "last_epoch": step,
        "_step_count": step + 1,
    }


def _schedule(
    checkpoint: Checkpoint, entry: dict[str, Any], count: int, loader: Loader, notes: Notes
) -> dict[str, Any] | None:
    state = _read_scheduler(checkpoint)
    if loader.trainer is not ACCELERATE and (state is None or checkpoint.trainer is not loader.trainer):
        # Without a scheduler's file, Trainer would skip the optimizer's state in silence.
        text = f"builds its own schedule from its arguments, and enters it at step {entry['last_epoch']}"
        notes.add("warning", "schedule-rebuilt", f"{loader.trainer.name} {text}")
        return entry
    return state and _for_groups(state, count)


def _for_groups(state: dict[str, Any], count: int) -> dict[str, Any]:
    """Groups are joined or split only where their rates are equal, so the first group's values serve for all."""
    lists = {key: value for key in _ONE_FOR_EACH_GROUP if isinstance(value := state.get(key), list) and value}
    result = state | {key: value[:1] * count for key, value in lists.items() if len(value) != count}
    if "_schedulers" in state:
        result["_schedulers"] = [_for_groups(inner, count) for inner in state["_schedulers"]]
    return result


def _read_scheduler(checkpoint: Checkpoint) -> dict[str, Any] | None:
    layout, index = checkpoint.layout, checkpoint.layout.label
    own = [f"scheduler_{index}.bin"] if index.isdigit() and index != "0" else ["scheduler.pt", "scheduler.bin"]
    for place in (folder / name for folder in (layout.folder, *layout.parents) for name in own):
        if place.is_file():
            with parsing(place):
                return dict(plain(Archive(place).root))
    return next(filter(None, map(_find_scheduler, _shared_state(checkpoint))), None)


def _shared_state(checkpoint: Checkpoint) -> Iterator[Contents]:
    yield checkpoint.contents
    folder = checkpoint.layout.folder
    yield from (read_torch_files([folder / name]) for name in folder.files() if _SHARED_FILE.fullmatch(name))


def _find_scheduler(contents: Contents) -> dict[str, Any] | None:
    """Every scheduler has a `last_epoch`. The outermost is taken, since one can hold others."""
    keys = [key for key in contents.values if re.fullmatch(r".*sched.*\.last_epoch", key)]
    if not keys:
        return None
    prefix = min(keys, key=len).removesuffix("last_epoch")
    fields = {key.removeprefix(prefix): read() for key, read in contents.values.items() if key.startswith(prefix)}
    state = nested(fields)
    # Flattening loses a list of empty dicts, which is how LambdaLR saves a `partial`, and it cannot load without one.
    return {"lr_lambdas": [None] * len(state.get("base_lrs", ()))} | state
