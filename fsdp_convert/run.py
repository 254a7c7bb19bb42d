"""What the verbs share: the `Run`, and the way from a path to a checkpoint and its skeleton.

`inspect` uses this module, so whatever needs torch or the Hub's client is imported where it is called.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from fsdp_convert.checkpoint.checkpoint import Checkpoint, OpenedStep, open_checkpoint
from fsdp_convert.checkpoint.search import find_steps
from fsdp_convert.checkpoint.step_choice import choose_checkpoints
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.distributed.group import Group
from fsdp_convert.distributed.launch import run_on_rank_zero
from fsdp_convert.engine.read_ahead import ReadAhead
from fsdp_convert.errors import CheckpointError, ConversionError, MissingOption, ModelError, UsageError
from fsdp_convert.options import (
    ABOUT_AN_ADAPTER,
    ABOUT_THE_MODEL,
    OutputOptions,
    ResumeOptions,
    SourceOptions,
    StrPath,
    note_ignored,
)
from fsdp_convert.reports import Notes, Progress, Report, Source
from fsdp_convert.storage.remote import absolute, is_url, open_place
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import main_element_type

if TYPE_CHECKING:
    from fsdp_convert.checkpoint.bases import Bases
    from fsdp_convert.skeleton.skeleton import Skeleton

Operand = TypeVar("Operand", bound=StrPath | list[StrPath])
Options = TypeVar("Options", bound=OutputOptions)
Result = TypeVar("Result")


@dataclass
class Run:
    """One call of a verb: the ranks that do its work, who hears of its progress, and the bases that it has opened."""

    group: Group = field(default_factory=Group)
    progress: Progress = field(default_factory=Progress)
    read_ahead: ReadAhead = field(default_factory=ReadAhead)
    branches: dict[str, str] = field(default_factory=dict)  # the step that was pushed to each

    @cached_property
    def bases(self) -> Bases:
        from fsdp_convert.checkpoint.bases import Bases

        return Bases(self.group.store)

    def place(self, path: StrPath) -> Place:
        return open_place(os.fspath(path), self.group.store)

    def open_steps(self, path: StrPath, options: SourceOptions) -> Iterator[OpenedStep]:
        """The steps that the options ask for, opened one at a time."""
        return choose_checkpoints(self.place(path), options.steps(), _select(options), self._given(options))

    def open(self, step: Step, options: SourceOptions) -> OpenedStep:
        """One step, with its files as its store has them."""
        notes = Notes()
        try:
            return OpenedStep(step.name, open_checkpoint(step, _select(options), notes, self._given(options)), notes)
        except CheckpointError as error:
            return OpenedStep(step.name, error, notes)

    def _given(self, options: SourceOptions) -> list[Place]:
        """The paths in other options, which must not be named as unused when they lie beside a step."""
        return [self.place(path) for path in options.paths().values()]

    def open_one_step(self, path: StrPath, options: SourceOptions) -> OpenedStep:
        if options.several_steps:
            raise UsageError("This takes one step. Only `convert` and `convert_steps` take several.")
        return next(self.open_steps(path, options))

    def steps(self, path: StrPath, *, wants_run: bool = True) -> list[Step]:
        """Those of a run folder; none for a single checkpoint."""
        steps, is_run = find_steps(self.place(path), wants_run, Notes())
        return steps if is_run else []

    def skeleton(
        self,
        checkpoint: Checkpoint,
        options: SourceOptions,
        notes: Notes,
        *,
        raw: bool = False,
        drops_frozen: bool = False,
    ) -> Skeleton:
        from fsdp_convert.skeleton.skeleton import build_skeleton, raw_skeleton, with_given_config

        resumes = isinstance(options, ResumeOptions)
        if raw:
            skeleton = raw_skeleton(checkpoint, notes, resumes=resumes)
            if options.base is None or resumes:
                return skeleton
            base = self.bases.open(options.base, options.base_revision, options.subfolder)
            return with_given_config(skeleton, base.parts(options.subfolder)[0])
        self.progress.stage("rebuilding the model")
        base = self.bases.find(checkpoint, options, notes)
        return build_skeleton(checkpoint, base, options, notes, drops_frozen=drops_frozen, resumes=resumes)


def on_first_rank(
    command: Callable[[Operand, Options, Run], Result], operand: Operand, options: Options, progress: Progress
) -> Result:
    """Run a command. Under torchrun the other ranks serve the first, and all return its result or raise its error."""
    folder = _common_folder(operand if isinstance(operand, list) else [operand])
    return run_on_rank_zero(folder, options.distributed, lambda group: command(operand, options, Run(group, progress)))[
        0
    ]


def _common_folder(paths: list[StrPath]) -> StrPath:
    """The path whose files each rank offers to the others, which must cover all the local checkpoints."""
    local = [absolute(text) for path in paths if not is_url(text := os.fspath(path))]
    return os.path.commonpath(local) if local and len(paths) > 1 else paths[0]


def each_step(
    command: Callable[[OpenedStep, str, Options, Run], Report], path: StrPath, name: str, options: Options, run: Run
) -> list[Report]:
    """Run a command on each chosen step. With several steps, one that fails is reported and the rest go on.

    `name` is the default output, with `{}` for the step's name.
    """
    reports: list[Report] = []
    run.progress.stage("reading the checkpoint")
    for opened in run.open_steps(path, options):
        output = output_of(name.format(opened.name), options)
        try:
            report = command(opened, output, options, run)
        except ConversionError as error:
            # If the first step lacks an option, all probably do, and the command line can still ask and start again.
            if not options.several_steps or (isinstance(error, MissingOption) and not reports):
                raise
            report = Report(status="failed", output=output, notes=list(opened.notes), error=str(error))
        reports.append(report)
        run.progress.finished(report)
    return reports


def output_of(default: str, options: OutputOptions) -> str:
    """-o itself for one step. With several steps, each has a folder inside -o."""
    if options.output is None:
        return default
    given = os.fspath(options.output)
    return posixpath.join(given, posixpath.basename(default)) if options.several_steps else given


def _select(options: SourceOptions) -> str | None:
    return None if options.select is None else str(options.select)


def describe(checkpoint: Checkpoint) -> Source:
    contents, element = checkpoint.contents, main_element_type(checkpoint.tensors.values())
    facts = (checkpoint.writer, contents.format, contents.world_size, checkpoint.step, checkpoint.nbytes)
    return Source(str(checkpoint.place), checkpoint.name, *facts, element.name if element else None)


def merged(skeleton: Skeleton, threads: int | None) -> Skeleton:
    """The merge is lazy where its formula is known here. Otherwise PEFT makes it in memory."""
    if (adapter := skeleton.adapter) is None:
        raise ModelError("--merge needs an adapter, and the checkpoint holds a full model. Drop the flag.")
    from fsdp_convert.engine.live import load_with_peft
    from fsdp_convert.libraries.peft import merge

    adapter.require_mergeable()
    skeleton.require_frozen_weights("a merge")
    if not (variant := adapter.why_not_streamed):
        return skeleton.with_merged(merge.merged_weights(adapter.model, adapter.weights, adapter.tensors))
    skeleton.notes.add(
        "note", "merged-in-memory", f"{variant} is merged by PEFT itself, which needs the whole model in memory"
    )
    skeleton.base.fetch(skeleton.weights.values())
    model = load_with_peft(skeleton.spec, adapter.needs_initialiser, "cpu", threads, in_float32=True)
    return skeleton.with_merged(merge.weights_after_peft_merge(model, adapter.weights))


def ignored_option_notes(skeleton: Skeleton, options: SourceOptions) -> Notes:
    """What there is to say about the options that cannot apply to this model."""
    notes = Notes()
    is_full_model = not skeleton.is_raw and not skeleton.trained.adapter
    if is_full_model and (flags := options.given_flags(ABOUT_AN_ADAPTER)):  # the adapter may have been lost
        notes.add(
            "warning",
            "no-adapter",
            f"the checkpoint holds no adapter, so the options about one have no effect: {flags}",
        )
    for names, reason in _ignored(skeleton, options):
        note_ignored(options, names, reason, notes)
    return notes


def report_ignored_options(skeleton: Skeleton, options: SourceOptions) -> None:
    skeleton.notes.extend(ignored_option_notes(skeleton, options))


def _ignored(skeleton: Skeleton, options: SourceOptions) -> Iterator[tuple[tuple[str, ...], str]]:
    if not getattr(options, "push_to_hub", None):
        yield ("private",), "nothing is pushed"
    if skeleton.is_raw:
        used = () if skeleton.base.is_own_config else ("base", "base_revision", "subfolder")
        unused = tuple(name for name in ABOUT_THE_MODEL if name not in used)
        yield (*unused, *ABOUT_AN_ADAPTER, "tokenizer"), "--raw builds no model"
        return
    if not skeleton.base.hub:
        yield ("base_revision",), "the base is not on the Hub"
    if not skeleton.architecture.reads_text:
        yield ("tokenizer",), f"{skeleton.architecture.class_name} takes no tokenizer"
    if skeleton.adapter:
        yield ("max_shard_size",), "an adapter is one file"
    if skeleton.trained.adapter:
        yield ("frozen_from_base",), "an adapter's frozen weights come from the base anyway"
