"""The `Checkpoint`: one model of one step, opened."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from fsdp_convert.checkpoint.adapters import adapter_names
from fsdp_convert.checkpoint.layouts import Layout, Reader, find_optimizer
from fsdp_convert.checkpoint.megatron import read_settings
from fsdp_convert.checkpoint.models import Model, choose_model
from fsdp_convert.checkpoint.sidecars import Sidecars, find_sidecars, has_model_config, model_folders, note_unused
from fsdp_convert.checkpoint.skip_reasons import Skip, SkipReason
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.checkpoint.trainers import MEGATRON, PYTORCH, TRANSFORMERS, Trainer, detect_trainer
from fsdp_convert.checkpoint.training_state import check_objects, optimizer_roots, state_roles
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import COPY_AGAIN, Unsupported
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored
from fsdp_convert.thresholds import LATE_BYTES_PER_SECOND, LATE_PAUSES, LATE_SECONDS

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module)\.")


@dataclass
class Checkpoint:
    """One model of one step, as its files were when it was opened. Leaving a `with` block closes those files."""

    place: Place
    name: str
    step: int | None
    trainer: Trainer
    layout: Layout
    contents: Contents
    sidecars: Sidecars
    tensors: dict[str, Lazy]  # all that can be weights, under their prefixes but without wrappers' names
    sections: dict[str, str]  # for each of those, the part of its name that comes from the nesting of dicts
    skipped_keys: dict[str, Skip]  # the other tensors, by their stored keys
    select: str | None  # a model that is still to be found among the tensors
    other_models: list[str]
    optimizer: Reader | None
    optimizer_files: list[Place] = field(default_factory=list)  # none if it shares the model's files
    unfinished: str | None = None  # the sign by which its trainer shows that the save did not finish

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

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The trainer's own, if it has any that change what the weights mean."""
        return read_settings(self.contents, self.sidecars.find("run_config.yaml")) if self.trainer is MEGATRON else {}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def optimizer_size(self) -> int:
        keys = (key for key, skip in self.skipped_keys.items() if skip.reason is SkipReason.OPTIMIZER)
        return sum(file.size for file in self.optimizer_files) + sum(self.contents.tensors[key].nbytes for key in keys)

    @property
    def has_checksums(self) -> bool:
        for tensor in self.tensors.values():
            with suppress(Unsupported):
                if isinstance(tensor, Stored) and tensor.numel:
                    return tensor.checksum(0) is not None
        return False


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def open_checkpoint(step: Step, select: str | None, notes: Notes, given: Collection[Place] = ()) -> Checkpoint:
    """Read the index of one of a step's models, and find what lies beside it. No weights are read.

    Raises `Unfinished` for a save that has not got as far as its index, and `CheckpointError` for any other fault.
    `given` are the paths that the user passed in other options, such as the base, which are not named as unused.
    """
    passed = {place.path for place in given} - {step.place.path}
    main, *rest = step.require_models()
    models = [main, *(model for model in rest if model.place.path not in passed)]
    labels = [model.layout.label for model in models]
    meant = [label for label in labels if label == select] or [name for name in labels if select in name.split("_")]
    label, select = (meant[0], None) if len(meant) == 1 else (step.select, select)  # `ema` is enough for `unet_ema`
    model, others = choose_model(step.place, models, label, notes)
    contents = model.layout.read()
    roles = state_roles(contents)
    skipped_keys = {key: Skip(role) for key, role in roles.items() if key in contents.tensors}
    keys = [key for key in contents.tensors if key not in skipped_keys]
    tensors = {without_wrappers(key): contents.tensors[key] for key in keys}
    contents.require(keys)
    check_objects(contents, keys, roles, notes)
    if len(tensors) < len(keys):
        raise CheckpointError(f"{contents.place} holds a tensor twice, with and without a wrapper's name. {COPY_AGAIN}")
    if not tensors:
        held = f"only {some(sorted(set(map(str, skipped_keys.values()))))}" if skipped_keys else "no tensors"
        raise CheckpointError(f"{contents.place} holds {held}, and no model. Pass the folder with the model's shards.")
    sidecars = find_sidecars(step, model)
    note_unused(step, sidecars, adapter_names(keys), given, notes)
    if unfinished := step.why_unfinished():
        notes.add("warning", "save-unfinished", f"{step.name} may not be whole, since {unfinished}")
    if contents.lacks_masters:
        text = f"{contents.place} holds no float32 master weights that can be placed, so its 16-bit weights are read"
        notes.add("note", "no-master-weights", text)
    optimizer = find_optimizer(model.layout)
    if (place := sidecars.find("trainer_state.json")) and not sidecars.trainer_state:
        notes.add("note", "trainer-state-damaged", f"{place} is damaged or empty, so the training loss is unknown")
    checkpoint = Checkpoint(
        place=step.place,
        name=step.name,
        step=sidecars.trainer_state.get("global_step", step.number),
        trainer=_trainer(step, model, contents, sidecars),
        layout=model.layout,
        contents=contents,
        sidecars=sidecars,
        tensors=tensors,
        sections={without_wrappers(key): "".join(f"{part}." for part in contents.path(key)[:-1]) for key in keys},
        skipped_keys=skipped_keys,
        select=select,
        other_models=others,
        optimizer=optimizer.read if optimizer else (lambda: contents) if optimizer_roots(contents) else None,
        optimizer_files=optimizer.files if optimizer else [],
        unfinished=unfinished,
    )
    _note_late_shards(step, contents, notes)
    return checkpoint


def _trainer(step: Step, model: Model, contents: Contents, sidecars: Sidecars) -> Trainer:
    """Trainers are told by the state dict's keys, and by the paths of files from each of the model's own folders."""
    files = [
        (folder / name).relative_to(owner)
        for owner in model_folders(step, model)
        for folder in dict.fromkeys([owner, *step.folders])
        if folder.is_within(owner)
        for name in folder.files()
    ]
    trainer = detect_trainer(step.name, files, [*contents.tensors, *contents.values])
    return trainer or (TRANSFORMERS if any(map(has_model_config, sidecars.folders)) else PYTORCH)


@dataclass(frozen=True)
class OpenedStep:
    """A step that was asked for: opened, or with the reason why it cannot be."""

    name: str
    outcome: Checkpoint | CheckpointError
    notes: Notes

    def checkpoint(self) -> Checkpoint:
        if isinstance(self.outcome, CheckpointError):
            raise self.outcome
        return self.outcome


def _note_late_shards(step: Step, contents: Contents, notes: Notes) -> None:
    """Warn of shards that were written long after the index and the other shards.

    A copy also leaves files in any order and far apart. But then the pause before a file is explained by its size, or
    is like the pause before other files, or is filled by the step's other files.
    """
    own = {file: file.modified or 0 for file in [*contents.shard_files, *contents.index_files]}
    if len(contents.shard_files) < 2 or max(own.values()) - min(own.values()) < LATE_SECONDS:
        return
    times = {file: file.modified or 0 for file in step.files()} | own
    files = sorted(times, key=lambda file: times[file])
    pauses = {file: times[file] - times[before] for before, file in pairwise(files)}
    # The index is written last, so only a pause after it can be one between two saves.
    start = max([min(own[file] for file in contents.shard_files), *(own[file] for file in contents.index_files)])
    if not (candidates := [file for file in files[2:] if start < times[file] <= max(own.values())]):
        return
    first = max(candidates, key=lambda file: pauses[file])
    late = [file for file in contents.shard_files if own[file] >= times[first]]
    size = max(file.size for file in late)
    pace = max((pause for file, pause in pauses.items() if file != first and _is_like(file, own, size)), default=0)
    if pauses[first] > max(LATE_SECONDS + size / LATE_BYTES_PER_SECOND, LATE_PAUSES * pace):
        notes.add(
            "warning",
            "late-shards",
            f"{some(file.name for file in late)} in {late[0].parent} {'were' if late[1:] else 'was'} written "
            f"{pauses[first] / 60:,.0f} minutes after the checkpoint's other files. If a later save into this folder "
            "was interrupted, the weights are a mix of two steps: use another step. A copy that was paused leaves "
            "such times too, and is harmless",
        )


def _is_like(file: Place, own: dict[Place, float], size: int) -> bool:
    """Small files beside the shards say nothing of a copy's pace, and are often edited later."""
    return file in own or 2 * file.size >= size
