"""The `inspect` verb: what a folder is, whether it is whole, and which command converts it.

It imports torch only to read values, or to build the model for --base.
"""

import math
import os
import re
import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, UNNAMED, adapter_names, is_peft_key, plain_name, sort_tensors
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.file_names import OPTIMIZER_FOLDER
from fsdp_convert.checkpoint.layouts import optimizer_folder
from fsdp_convert.checkpoint.lora_settings import factor_ranks, find_lora_settings
from fsdp_convert.checkpoint.optimizer import read_optimizer
from fsdp_convert.checkpoint.sidecars import Sidecars
from fsdp_convert.checkpoint.step_choice import best_step
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.messages import size_text, some
from fsdp_convert.options import ABOUT_AN_ADAPTER, ABOUT_THE_MODEL, SourceOptions, StrPath, note_ignored
from fsdp_convert.reports import InspectReport, Notes, RunStep
from fsdp_convert.run import Run, describe, report_ignored_options
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored

# An optimizer's index is twice the model's, and with a thousand ranks would take most of the time and memory.
_QUICK_INDEX_BYTES = 64 << 20
# Embeddings and heads, outside the numbered layers.
_OFTEN_TIED = re.compile(r"([^.\d][^.]*\.)*(\w*embed\w*|\w*head|wte|shared|output|decoder|proj_out)\.weight$")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _optimizer(checkpoint: Checkpoint, notes: Notes) -> tuple[dict[str, Any] | None, list[str]]:
    """Its description, and the names of the parameters that it trained."""
    folder = optimizer_folder(checkpoint.layout)
    if folder and (size := (folder / ".metadata").size) > _QUICK_INDEX_BYTES:
        notes.add(
            "note",
            "optimizer-unchecked",
            f"the optimizer's index takes {size_text(size)}, so its state and groups are not checked",
        )
        return {"size": sum((folder / name).size for name in folder.files()), "slots": [], "groups": []}, []
    try:
        if (state := read_optimizer(checkpoint)) is None:
            return None, []
        slots, tensors = state.slots(), state.contents.tensors
        groups = [
            {"parameters": len(group["params"])}
            | {key: float(group[key]) for key in ("lr", "weight_decay") if key in group and _is_number(group[key])}
            for group in state.groups()
        ]
    except CheckpointError as error:
        return {"problem": str(error)}, []
    size = sum(tensors[key].nbytes for own in slots.values() for key in own.values() if key in tensors)
    kinds = sorted({slot for own in slots.values() for slot in own})
    return {"size": size, "slots": kinds, "groups": groups}, [name for name in slots if isinstance(name, str)]


def _adapters(checkpoint: Checkpoint, trained: list[str], options: SourceOptions, notes: Notes) -> list[dict[str, Any]]:
    adapters, stored = [], sort_tensors(checkpoint.tensors).lora
    for key, modules in stored.items():
        name = key if key != UNNAMED else next(iter(adapter_names(trained)), "") or "default"
        is_alone = len(stored) == 1
        is_meant = is_alone or name == (options.adapter_name or "default")
        told = options if is_meant else replace(options, lora_alpha=None, adapter_config=None)
        try:
            alpha = find_lora_settings(checkpoint.sidecars, name, modules, told, notes, is_alone=is_alone).alpha
        except ModelError as error:
            notes.add("warning", "adapter-settings", str(error))
            alpha = None
        targets = sorted({plain_name(module).rpartition(".")[2] for module in modules})
        adapters.append({"name": name, "ranks": factor_ranks(modules), "targets": targets, "lora_alpha": alpha})
    return adapters


def _are_tied(first: Lazy, second: Lazy) -> bool:
    """Tied tensors are cut alike, so their checksums tell, and values are read only in a format that has none."""
    if isinstance(first, Stored) and isinstance(second, Stored) and (signature := first.signature()):
        return signature == second.signature()
    from fsdp_convert.tensors.compare import same_values

    return same_values(first, second)


def _distinct_tensors(checkpoint: Checkpoint, notes: Notes) -> list[Lazy]:
    """A state dict holds a tied embedding under each of its names, and it is one parameter."""
    distinct = dict(checkpoint.tensors)
    often_tied = [name for name, tensor in distinct.items() if len(tensor.shape) == 2 and _OFTEN_TIED.fullmatch(name)]
    for owner, name in combinations(often_tied, 2):
        if owner in distinct and name in distinct and _are_tied(distinct[owner], distinct[name]):
            notes.add("note", "tied-counted-once", f"{name} is tied to {owner}, and is counted once")
            del distinct[name]
    return list(distinct.values())


def _models(checkpoint: Checkpoint) -> list[str]:
    """What --select can choose between."""
    if checkpoint.other_models:
        return [checkpoint.layout.label, *checkpoint.other_models]
    sections = sorted({section.strip(".") or "model" for section in checkpoint.sections.values()})
    return sections if len(sections) > 1 else []


def _resuming(checkpoint: Checkpoint, report: InspectReport, absent_aliases: list[str], prepare: str) -> list[str]:
    advice = []
    if report.adapters or any(PEFT_PREFIX in key for key in checkpoint.tensors):
        advice.append(
            "load the adapter with is_trainable=True, or the new optimizer's groups are empty (\"parameter group "
            "that doesn't match the size of optimizer's group\"); no conversion cures that"
        )
    if absent_aliases:
        advice.append(
            f"tied aliases are absent ({some(absent_aliases)}), so a strict load fails with "
            '"Missing key(s) in state_dict"'
        )
    if report.optimizer is None:
        return [*advice, "there is no optimizer state, so training can only restart from the weights"]
    if "problem" in report.optimizer:
        return [*advice, f"to restart from the weights alone: {prepare} --weights-only"]
    if checkpoint.contents.world_size > 1:
        advice.append(
            "as it is, this resumes only under the library that sharded it. FSDP also needs the same "
            "state_dict_type: FULL_STATE_DICT would miss pytorch_model_fsdp.bin"
        )
        advice.append("prepare-resume --for dcp takes it to FSDP, and --for verl to verl on any number of ranks")
    return [*advice, f"to resume anywhere: {prepare}"]


def _needs_base(checkpoint: Checkpoint, options: SourceOptions) -> bool:
    return options.base is None and not (checkpoint.sidecars.named_base() or checkpoint.sidecars.config_folder())


def _command(verb: list[str], path: StrPath, checkpoint: Checkpoint, options: SourceOptions, needs_alpha: bool) -> str:
    words = ["fsdp-convert", *verb, os.fspath(path)]
    for name, value in vars(options).items():
        if value is not None and value is not False:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    if _needs_base(checkpoint, options):
        words += ["--base", "BASE_MODEL"]
    return shlex.join([*words, *(["--lora-alpha", "ALPHA"] if needs_alpha else [])])


def _unfinished(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.place} is an unfinished save: {checkpoint.unfinished}. Use another step."


def _overview(steps: list[Step], options: SourceOptions, run: Run) -> list[RunStep]:
    """One row for each step. Each index is read in turn and dropped, so that memory does not grow with the run."""
    run.progress.stage("reading the steps")
    best = None
    with suppress(CheckpointError):
        best = best_step(steps, Notes()) if steps else None
    return [_row(step.snapshot(), best, options, run) for step in steps]


def _row(step: Step, best: int | None, options: SourceOptions, run: Run) -> RunStep:
    try:
        checkpoint = run.open(step, options).checkpoint()
        problem = _unfinished(checkpoint) if checkpoint.unfinished else None
        sidecars, optimizer_size = checkpoint.sidecars, checkpoint.optimizer_size
    except CheckpointError as error:
        problem, sidecars = str(error), Sidecars((step.place,), None)
        files = [file for file in step.files() if OPTIMIZER_FOLDER.search(file.relative_to(step.place))]
        optimizer_size = sum(file.size for file in files)
    loss = sidecars.last_loss()
    step.place.store.close_files()
    return RunStep(
        step=step.number,
        name=step.name,
        path=str(step.place),
        complete=problem is None,
        size=step.size,
        optimizer_size=optimizer_size,
        loss=loss if loss is not None and math.isfinite(loss) else None,
        best=best is not None and step.number == best,
        problem=problem,
    )


def inspect_path(path: StrPath, options: SourceOptions, run: Run) -> InspectReport:
    """Describe the chosen step from its indexes, and for a run folder list every step as well."""
    rows = _overview(run.steps(path, wants_run=options.step is not None), options, run)
    numbers = [row.step for row in rows if row.step is not None]
    report = InspectReport(path=str(run.place(path)), complete=False, steps=numbers, run=rows)
    try:
        opened = run.open_one_step(path, options)
        checkpoint, notes = opened.checkpoint(), opened.notes
    except CheckpointError as error:
        return replace(report, problem=str(error))
    if checkpoint.unfinished:
        return replace(report, problem=_unfinished(checkpoint))
    optimizer, trained = _optimizer(checkpoint, notes)
    sizes: Counter[str] = Counter()
    for tensor in (distinct := _distinct_tensors(checkpoint, notes)):
        sizes[tensor.element.name] += tensor.nbytes
    report = replace(
        report,
        complete=True,
        source=describe(checkpoint),
        models=_models(checkpoint),
        parameters=sum(tensor.numel for tensor in distinct),
        dtypes=dict(sizes.most_common()),
        adapters=_adapters(checkpoint, trained, options, notes),
        optimizer=optimizer,
        tensors={
            name: {"shape": list(tensor.shape), "dtype": tensor.element.name, "chunks": len(tensor.indices)}
            for name, tensor in checkpoint.tensors.items()
            if isinstance(tensor, Stored)
        },
    )
    report, absent = _with_base(checkpoint, options, report, notes, run) if options.base is not None else (report, [])
    if options.base is None:
        note_ignored(options, ABOUT_THE_MODEL, "inspect builds no model without --base", notes)
        if not any(map(is_peft_key, checkpoint.tensors)):
            note_ignored(options, ABOUT_AN_ADAPTER, "the checkpoint holds no adapter", notes)
    given = options.lora_alpha or options.adapter_config
    needs_alpha = not given and any(adapter["lora_alpha"] is None for adapter in report.adapters)
    command, prepare = (_command(verb, path, checkpoint, options, needs_alpha) for verb in ([], ["prepare-resume"]))
    if _needs_base(checkpoint, options):
        notes.add(
            "note",
            "base-unnamed",
            "the checkpoint does not name its base; for a model that is not transformers', use --raw instead",
        )
    command += " --peft" * bool(report.adapters)
    return replace(
        report,
        notes=list(notes),
        resuming=_resuming(checkpoint, report, absent, prepare),
        command=None if report.problem else command,
    )


def _with_base(
    checkpoint: Checkpoint, options: SourceOptions, report: InspectReport, notes: Notes, run: Run
) -> tuple[InspectReport, list[str]]:
    """What differs from the base, and the tied names that the checkpoint leaves out."""
    from fsdp_convert.skeleton.skeleton import build_skeleton

    try:
        base = run.bases.find(checkpoint, options, notes)
        skeleton = build_skeleton(checkpoint, base, options, notes, needs_alpha=False)
    except (ModelError, CheckpointError) as error:
        return replace(report, problem=str(error)), []
    report_ignored_options(skeleton, options)
    absent = []
    for group in [] if skeleton.adapter else skeleton.architecture.ties:
        lacking = [name for name in group if skeleton.prefix + name not in checkpoint.tensors]
        absent += lacking if len(lacking) < len(group) else []
    return replace(report, model_class=skeleton.architecture.class_name), absent
