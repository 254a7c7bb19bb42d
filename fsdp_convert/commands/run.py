"""What the verbs share: the `Run`, and the way from a path to a checkpoint and its skeleton."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fsdp_convert.checkpoint.base import Bases
from fsdp_convert.checkpoint.checkpoint import Checkpoint, Choice, choose_checkpoints
from fsdp_convert.checkpoint.steps import find_steps
from fsdp_convert.errors import UsageError
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Notes, Progress, Source
from fsdp_convert.skeleton.raw import raw_skeleton
from fsdp_convert.skeleton.skeleton import Skeleton, build_skeleton
from fsdp_convert.storage.remote import open_place
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.dtypes import dtype_name
from fsdp_convert.tensors.lazy import main_dtype


@dataclass
class Run:
    """One call of a verb: the ranks that do its work, who hears of its progress, and the bases that it has opened."""

    group: Group = field(default_factory=Group)
    progress: Progress = field(default_factory=Progress)

    @cached_property
    def bases(self) -> Bases:
        return Bases(self.group.store)

    def place(self, path: StrPath) -> Place:
        return open_place(os.fspath(path), self.group.store)

    def choices(self, path: StrPath, options: SourceOptions) -> Iterator[Choice]:
        """The steps that the options ask for, opened one at a time."""
        select = None if options.select is None else str(options.select)
        return choose_checkpoints(self.place(path), options.steps(), select)

    def only_choice(self, path: StrPath, options: SourceOptions) -> Choice:
        if options.several_steps:
            raise UsageError("This takes one step. Only `convert` and `convert_steps` take several.")
        return next(self.choices(path, options))

    def step_numbers(self, path: StrPath, options: SourceOptions) -> list[int]:
        """Those of a run folder; none for a single checkpoint."""
        steps, is_run = find_steps(self.place(path), options.step is not None, Notes())
        return [step.number for step in steps if step.number is not None] if is_run else []

    def skeleton(
        self,
        checkpoint: Checkpoint,
        options: SourceOptions,
        notes: Notes,
        *,
        raw: bool = False,
        drops_frozen: bool = False,
    ) -> Skeleton:
        if raw:
            return raw_skeleton(checkpoint, notes)
        self.progress.stage("rebuilding the model")
        base = self.bases.find(checkpoint, options, notes)
        return build_skeleton(checkpoint, base, options, notes, drops_frozen=drops_frozen)


def describe(checkpoint: Checkpoint) -> Source:
    contents, dtype = checkpoint.contents, main_dtype(checkpoint.tensors.values())
    facts = (checkpoint.writer, contents.format, contents.world_size, checkpoint.step, checkpoint.nbytes)
    return Source(str(checkpoint.place), checkpoint.name, *facts, dtype_name(dtype) if dtype else None)
