"""The optimizer's and the scheduler's files, in the form that a resume loads."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import Group, nested, read_optimizer, refusal
from fsdp_convert.checkpoint.trainers import TRANSFORMERS_TRAINER
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import Archive, plain
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import parsing
from fsdp_convert.formats.torch_files import read_torch_files
from fsdp_convert.messages import some
from fsdp_convert.plan.plan import TensorFile
from fsdp_convert.plan.torch_layout import torch_file
from fsdp_convert.reports import Notes
from fsdp_convert.resume.matching import MatchedState, as_trainer_groups, match_state
from fsdp_convert.resume.parameters import Parameters, Spellings
from fsdp_convert.tensors.lazy import Lazy

GROUPS_FILE = "parameter_groups.json"  # the names behind the optimizer's positions
_ONE_FOR_EACH_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs")
_SHARED_FILE = re.compile(r"extra_state_.*_rank_0\.pt|meta\.pt")  # verl's, and Lightning's


@dataclass(frozen=True)
class Loader:
    """What will load the output."""

    target: str
    is_trainer: bool  # or else an Accelerator


@dataclass(frozen=True)
class OptimizerPlan:
    optimizer: TensorFile
    scheduler: TensorFile | None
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
    step = checkpoint.step if checkpoint.step is not None else matched.step
    schedule = _schedule(checkpoint, step, groups, loader, notes)
    schedule_file = "scheduler.pt" if loader.is_trainer else "scheduler.bin"
    return OptimizerPlan(
        _optimizer_file(matched, groups, loader),
        None if schedule is None else torch_file(schedule_file, schedule, {}),
        step,
        [group["params"] for group in groups] if matched.has_names else None,
        is_default,
    )


def _groups(matched: MatchedState, parameters: Parameters, loader: Loader, notes: Notes) -> tuple[list[Group], bool]:
    if not matched.has_names:
        if loader.target == "fsdp":
            raise refusal("FSDP loads it by name, and it is kept by position in an order that only its script knows")
        notes.add(
            "warning",
            "optimizer-order-unknown",
            "the optimizer's state has no names and no known order, so its positions are kept as they are: "
            "build the optimizer exactly as the training script did",
        )
        return matched.groups, True
    if parameters.is_raw:  # no class shows the order that the loader will choose, so the groups are built by name
        return matched.groups, False
    if not loader.is_trainer:
        return matched.groups, [group["params"] for group in matched.groups] == [parameters.trainable]
    if groups := as_trainer_groups(matched.groups, parameters, notes):
        return groups, True
    notes.add(
        "warning",
        "optimizer-groups-differ",
        "the optimizer's groups are not Trainer's own: pass it an optimizer with the same groups",
    )
    return matched.groups, False


def _optimizer_file(matched: MatchedState, groups: list[Group], loader: Loader) -> TensorFile:
    members = [name for group in groups for name in group["params"]]
    if dropped := matched.state.keys() - set(members):
        raise refusal(f"{some(sorted(map(str, dropped)))} was trained, and is frozen in the model that Trainer gets")
    keys = {name: name if loader.target == "fsdp" else position for position, name in enumerate(members)}
    # FSDP2 refuses a file that omits a parameter which never had a gradient, and takes an empty entry.
    listed = members if loader.target == "fsdp" else [name for name in members if name in matched.state]
    document = {
        "state": {keys[name]: nested(matched.state.get(name, {})) for name in listed},
        "param_groups": [group | {"params": [keys[name] for name in group["params"]]} for group in groups],
    }
    labels = {
        value: f"{slot} of {name}"
        for name, slots in matched.state.items()
        for slot, value in slots.items()
        if isinstance(value, Lazy)
    }
    return torch_file("optimizer.pt" if loader.target == "trainer" else "optimizer.bin", document, labels)


def _schedule(
    checkpoint: Checkpoint, step: int, groups: list[Group], loader: Loader, notes: Notes
) -> dict[str, Any] | None:
    state = read_scheduler(checkpoint)
    if loader.is_trainer and (state is None or checkpoint.trainer is not TRANSFORMERS_TRAINER):
        # Without a scheduler's file, Trainer would skip the optimizer's state in silence.
        notes.add(
            "warning",
            "schedule-rebuilt",
            f"Trainer builds its own schedule from its arguments, and enters it at step {step}",
        )
        return {
            "base_lrs": [group.get("initial_lr", group.get("lr")) for group in groups],
            "_last_lr": [group.get("lr") for group in groups],
            "lr_lambdas": [None] * len(groups),
            "last_epoch": step,
            "_step_count": step + 1,
        }
    return state and _for_groups(state, len(groups))


def _for_groups(state: dict[str, Any], count: int) -> dict[str, Any]:
    """Groups are joined or split only where their rates are equal, so the first group's values serve for all."""
    lists = {key: value for key in _ONE_FOR_EACH_GROUP if isinstance(value := state.get(key), list) and value}
    result = state | {key: value[:1] * count for key, value in lists.items() if len(value) != count}
    if "_schedulers" in state:
        result["_schedulers"] = [_for_groups(inner, count) for inner in state["_schedulers"]]
    return result


def read_scheduler(checkpoint: Checkpoint) -> dict[str, Any] | None:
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
