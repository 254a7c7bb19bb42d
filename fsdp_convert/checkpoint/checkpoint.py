"""The `Checkpoint`, and the choice of step and model that leads to one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fsdp_convert.checkpoint.fates import Fate, Reason
from fsdp_convert.checkpoint.foreign import refuse_foreign_keys
from fsdp_convert.checkpoint.formats.contents import Contents, KeyPath, digest_of
from fsdp_convert.checkpoint.formats.damage import COPY_AGAIN, Unfinished
from fsdp_convert.checkpoint.formats.unpickle import refusal
from fsdp_convert.checkpoint.layouts import MAIN_LABELS, Layout, Reader, find_optimizer
from fsdp_convert.checkpoint.records import Records, find_records, trainer_of
from fsdp_convert.checkpoint.steps import Step, best_step, find_steps
from fsdp_convert.checkpoint.trainers import Trainer
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module)\.")
_TRAINING_STATE = re.compile(
    r"(lr_)?schedulers?(_\d+)?|(grad_?)?scaler|rng(_states?)?|random_states?|data_?loader|dataset_state|train_state"
    r"|loops|callbacks|(train|eval)_metrics|timestamp|(global_)?step|epoch|iteration|loss"
)
_OPTIMIZER = re.compile(r"optim(izers?)?(_\w+)?|opt")


@dataclass
class Checkpoint:
    """One model of one step, as its files were when it was opened. Leaving a `with` block closes those files."""

    place: Place
    name: str
    step: int | None
    trainer: Trainer
    layout: Layout
    contents: Contents
    records: Records
    tensors: dict[str, Lazy]  # all that can be weights, under their prefixes but without wrappers' names
    sections: dict[str, str]  # for each of those, the part of its name that comes from the nesting of dicts
    set_aside: dict[str, Fate]  # the other tensors, by their stored keys
    select: str | None  # a model that is still to be found among the tensors
    other_models: list[str]
    optimizer: Reader | None

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, CheckpointError):
                self.place.store.check_unchanged()  # a file that is being rewritten only looks damaged
        finally:
            self.place.store.close_files()

    @property
    def writer(self) -> str:
        return self.trainer.name

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def has_checksums(self) -> bool:
        tensor = next((tensor for tensor in self.tensors.values() if isinstance(tensor, Stored) and tensor.numel), None)
        return tensor is not None and tensor.extent(0).storage.checksum is not None

    def fingerprint(self) -> str:
        """Tells this save from others. Indexes can be equal across steps, so some values go in too."""
        tensors = [tensor for _, tensor in sorted(self.tensors.items()) if tensor.numel]
        trained = [tensor for name, tensor in sorted(self.tensors.items()) if "lora_" in name and tensor.numel]
        sample = tensors[:: -(-len(tensors) // 8) or 1] + trained[:2]
        values = (raw_bytes(tensor.read(first_elements(tensor))).tobytes() for tensor in sample)
        return digest_of([self.contents.digest, *values])[:32]


def first_elements(tensor: Lazy, limit: int = 4096) -> Box:
    sizes = []
    for size in reversed(tensor.shape):
        sizes.append(min(size, max(1, limit)))
        limit //= max(1, size)
    return Box.whole(sizes[::-1])


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def optimizer_roots(contents: Contents) -> set[str]:
    """The prefixes under which an optimizer's `state` and `param_groups` lie."""
    keys = [*contents.values, *contents.tensors]
    return {match[1] for key in keys if (match := re.match(r"((?:.*?\.)??)param_groups(\.|$)", key))}


def _role(path: KeyPath, state_dicts: set[KeyPath], roots: tuple[str, ...]) -> Reason | None:
    """What a key holds, unless it can be a weight. Only nesting is trusted: a module may be called `scaler` too."""
    outer = [str(step) for step in (path[:-1] if path[:-1] in state_dicts else path)][:2]
    if ".".join(map(str, path)).startswith(roots):
        return Reason.OPTIMIZER
    if outer[:1] == ["model"]:
        return None
    if any(_OPTIMIZER.fullmatch(step) for step in outer):
        return Reason.OPTIMIZER
    return Reason.TRAINING_STATE if any(_TRAINING_STATE.fullmatch(step) for step in outer) else None


def _roles(contents: Contents) -> dict[str, Reason]:
    """The keys that cannot be weights, each with what it is."""
    roots = tuple(f"{root}{part}." for root in optimizer_roots(contents) for part in ("state", "param_groups"))
    state_dicts = {path[:-1] for path in map(contents.path, contents.tensors) if "." in str(path[-1])}
    keys = [*contents.tensors, *contents.foreign]
    return {key: role for key in keys if (role := _role(contents.path(key), state_dicts, roots))}


def _check_objects(contents: Contents, weights: list[str], roles: dict[str, Reason], notes: Notes) -> None:
    """Objects that could not be read are harmless beside a model, but not within one."""
    nests = {contents.path(key)[:-1] for key in weights}
    for key, kind in contents.foreign.items():
        path = contents.path(key)
        if not weights or ("." in str(path[-1]) and path[:-1] in nests and not key.endswith("._extra_state")):
            if key not in contents.opaque:
                raise refusal(contents.place, f"{kind} as {key}")
            raise CheckpointError(
                f"{key} in {contents.place} is a {kind}, not a dense tensor, so its values cannot be read. It may be "
                "quantised, sparse or on the meta device. Save the model again with plain tensors."
            )
        if key not in roles:
            notes.add("note", f"{key} is an object of {kind}, not a tensor, and was left unread")


def _check_unsharded(contents: Contents, weights: list[str], notes: Notes) -> None:
    if any("flat_param" in key for key in weights):
        notes.add(
            "assumption",
            "LOCAL_STATE_DICT stores no names, so the model's class is taken to declare its parameters in the order "
            "that it did in training; the forward check's loss shows whether it does",
        )
        return  # the named pieces beside a flat parameter differ by design
    if ragged := sorted(contents.ragged.intersection(weights)):
        raise CheckpointError(
            f"The ranks in {contents.place} each saved their own piece of {some(ragged)} as a plain tensor, which does "
            "not say where it belongs. Save again with torch.distributed.checkpoint, or without to_local()."
        )
    if divergent := sorted(contents.divergent.intersection(weights)):
        notes.add("warning", f"{some(divergent)}: not sharded, yet different on each rank; rank 0's values are used")


def _choose_layout(step: Step, select: str | None, notes: Notes) -> tuple[Layout, str | None, list[str]]:
    layouts = step.layouts()
    by_label = {layout.label: layout for layout in layouts}
    label = select if select in by_label else step.select
    if label is not None and label not in by_label:
        raise CheckpointError(f"{step.place} has no model {label}. Its models: {some(by_label)}.")
    layout = by_label[label] if label else layouts[0]
    others = [other for other in by_label if other != layout.label]
    if others and label is None:
        notes.add("note", f"took model {layout.label}; --select {' or '.join(others)} takes another")
    if label is None and layout.label not in MAIN_LABELS:
        notes.add("warning", f"{step.place} lacks a main model, so its model {layout.label} is taken")
    return layout, None if select in by_label else select, others


def open_checkpoint(step: Step, select: str | None, notes: Notes) -> Checkpoint:
    step = replace(step, place=Place(step.place.store.snapshot(), step.place.path))
    layout, select, others = _choose_layout(step, select, notes)
    contents = layout.read()
    refuse_foreign_keys(step.place, contents.tensors)
    roles = _roles(contents)
    set_aside = {key: Fate(role) for key, role in roles.items() if key in contents.tensors}
    keys = [key for key in contents.tensors if key not in set_aside]
    tensors = {without_wrappers(key): contents.tensors[key] for key in keys}
    _check_objects(contents, keys, roles, notes)
    _check_unsharded(contents, keys, notes)
    if len(tensors) < len(keys):
        raise CheckpointError(f"{contents.place} holds a tensor twice, with and without a wrapper's name. {COPY_AGAIN}")
    if not tensors:
        held = f"only {some(sorted(set(map(str, set_aside.values()))))}" if set_aside else "no tensors"
        raise CheckpointError(f"{contents.place} holds {held}, and no model. Pass the folder with the model's shards.")
    records = find_records(step.place, layout.folder)
    if (place := records.find("trainer_state.json")) and not records.trainer_state():
        notes.add("note", f"{place} is damaged or empty, so the training loss is unknown")
    return Checkpoint(
        place=step.place,
        name=step.name,
        step=records.trainer_state().get("global_step", step.number),
        trainer=trainer_of(step.name, contents, records),
        layout=layout,
        contents=contents,
        records=records,
        tensors=tensors,
        sections={without_wrappers(key): "".join(f"{part}." for part in contents.path(key)[:-1]) for key in keys},
        set_aside=set_aside,
        select=select,
        other_models=others,
        optimizer=find_optimizer(layout) or (partial(_same, contents) if optimizer_roots(contents) else None),
    )


def _same(contents: Contents) -> Contents:
    return contents


@dataclass(frozen=True)
class Choice:
    """A step that was asked for: opened, or with the reason why it cannot be."""

    name: str
    outcome: Checkpoint | CheckpointError
    notes: Notes

    def checkpoint(self) -> Checkpoint:
        if isinstance(self.outcome, CheckpointError):
            raise self.outcome
        return self.outcome


def choose_checkpoints(place: Place, wanted: str | tuple[int, ...] | None, select: str | None) -> Iterator[Choice]:
    """Open the wanted steps one at a time. `wanted` is their numbers, `last`, `best`, `all`, or None."""
    shared = Notes()
    steps, _ = find_steps(place, wanted is not None, shared)

    def attempt(step: Step) -> Choice:
        notes = Notes(shared)
        try:
            return Choice(step.name, open_checkpoint(step, select, notes), notes)
        except CheckpointError as error:
            return Choice(step.name, error, notes)

    numbers = (best_step(steps),) if wanted == "best" else wanted
    if isinstance(numbers, tuple):
        for number in numbers:
            matching = [step for step in steps if step.number == number]
            there = some((step.number for step in steps if step.number is not None), 12) or "not numbered"
            absent = CheckpointError(f"{place} has no step {number}. Its steps are {there}.")
            yield attempt(matching[-1]) if matching else Choice(f"step {number}", absent, Notes())
        return
    skipped: list[Choice] = []
    while steps and isinstance((newest := attempt(steps.pop())).outcome, CheckpointError):
        skipped.append(newest)
    if isinstance(newest.outcome, CheckpointError):
        yield skipped[0]
        return
    # The newest saves may still be in progress. An older one that has an index and cannot be read is a failure.
    for choice in map(attempt, steps if wanted == "all" else []):
        if isinstance(choice.outcome, Unfinished):
            skipped.append(choice)
        else:
            yield choice
    for choice in skipped:
        newest.notes.add("warning", f"skipped {choice.name}, which is unfinished or damaged: {choice.outcome}")
    yield newest
