"""What the verbs share: the group that runs them, and the way from a path to a skeleton."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from fsdp_convert.checkpoint.checkpoint import Checkpoint, Choice, choose_checkpoints
from fsdp_convert.checkpoint.steps import find_steps
from fsdp_convert.errors import ConversionError, ModelError, UsageError
from fsdp_convert.options import RunOptions, SourceOptions, StrPath
from fsdp_convert.ranks.group import Group
from fsdp_convert.reports import Notes, Source
from fsdp_convert.storage.remote import open_place
from fsdp_convert.tensors.dtypes import dtype_name
from fsdp_convert.tensors.lazy import main_dtype

if TYPE_CHECKING:
    from fsdp_convert.checkpoint.base import Bases
    from fsdp_convert.skeleton.skeleton import Skeleton

Outcome = TypeVar("Outcome")


def lead(path: StrPath, distributed: bool, work: Callable[[Group], Outcome]) -> tuple[Outcome, Group]:
    """Run `work` on the first rank while the others serve it. All return its result, or raise its error."""
    if not distributed:
        return work(group := Group()), group
    from fsdp_convert.ranks.ranks import Ranks

    ranks = Ranks(os.fspath(path))
    return ranks.lead(work), ranks


def describe(checkpoint: Checkpoint) -> Source:
    contents, dtype = checkpoint.contents, main_dtype(checkpoint.tensors.values())
    facts = (checkpoint.writer, contents.format, contents.world_size, checkpoint.step, checkpoint.nbytes)
    return Source(str(checkpoint.place), checkpoint.name, *facts, dtype_name(dtype) if dtype else None)


class Job:
    """transformers is imported only once a skeleton is wanted."""

    def __init__(self, path: StrPath, options: SourceOptions, group: Group) -> None:
        self.place, self.options, self.group = open_place(os.fspath(path), group.store), options, group

    @cached_property
    def bases(self) -> "Bases":
        from fsdp_convert.checkpoint.base import Bases

        return Bases(self.group.store)

    def choices(self) -> Iterator[Choice]:
        select = None if self.options.select is None else str(self.options.select)
        return choose_checkpoints(self.place, self.options.steps(), select)

    def step_numbers(self) -> list[int]:
        """Those of a run folder; none for a single checkpoint."""
        steps, is_run = find_steps(self.place, self.options.step is not None, Notes())
        return [step.number for step in steps if step.number is not None] if is_run else []

    def only_checkpoint(self) -> tuple[Checkpoint, Notes]:
        if self.options.several_steps:
            raise UsageError("This takes one step. Only `convert` and `convert_steps` take several.")
        choice = next(self.choices())
        if isinstance(choice.outcome, ConversionError):
            raise choice.outcome
        return choice.outcome, choice.notes

    def skeleton(self, checkpoint: Checkpoint, notes: Notes) -> "Skeleton":
        from fsdp_convert.skeleton.lora.settings import refuse_prompt_learning
        from fsdp_convert.skeleton.skeleton import build_skeleton

        refuse_prompt_learning(checkpoint)
        return build_skeleton(checkpoint, self.bases.find(checkpoint, self.options, notes), self.options, notes)

    def merged(self, skeleton: "Skeleton", notes: Notes) -> "Skeleton":
        """The skeleton with its adapter merged in: lazily where it is known how, and else by PEFT in memory."""
        if (adapter := skeleton.adapter) is None:
            raise ModelError("--merge needs an adapter, and the checkpoint holds a full model. Drop the flag.")
        from fsdp_convert.engine.live import load_with_peft
        from fsdp_convert.libraries.peft import merge

        adapter.require_mergeable()
        skeleton.require_frozen_weights("a merge")
        if not (variant := merge.why_not_streamed(adapter)):
            return skeleton.with_merged(merge.merged_weights(adapter), notes)
        notes.add("note", f"{variant} is merged by PEFT itself, which needs the whole model in memory")
        skeleton.base.fetch(skeleton.weights.values())
        threads = self.options.threads if isinstance(self.options, RunOptions) else None
        model = load_with_peft(skeleton.assembly, adapter.needs_initialiser, "cpu", threads, in_float32=True)
        return skeleton.with_merged(merge.weights_after_peft_merge(model, adapter), notes)
