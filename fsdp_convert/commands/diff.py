"""The `diff` verb: whether two checkpoints or model folders hold the same weights, and where they differ."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fsdp_convert.checkpoint.adapters import is_peft_key
from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint, OpenedStep
from fsdp_convert.checkpoint.layouts import read_files
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.engine.workers import Job, run_jobs
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.differences import brief, model_differences, scale_changes
from fsdp_convert.messages import some
from fsdp_convert.options import DiffOptions, StrPath, note_ignored
from fsdp_convert.reports import DiffReport, Notes, TensorChange
from fsdp_convert.run import Run, describe, ignored_option_notes, merged
from fsdp_convert.skeleton.extras import EXTRA_FOLDER
from fsdp_convert.skeleton.skeleton import Skeleton, build_skeleton, raw_skeleton
from fsdp_convert.storage.hub import HubStore, looks_like_path
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.compare import Change
from fsdp_convert.tensors.lazy import Lazy

Pair = tuple[Lazy, Lazy]


def diff_checkpoints(paths: Sequence[StrPath], options: DiffOptions, run: Run) -> DiffReport:
    run.progress.stage("reading the checkpoints")
    notes = Notes()
    opened_steps = _open_steps(paths, options, notes, run)
    with opened_steps[0].checkpoint() as first, opened_steps[1].checkpoint() as second:
        skeletons = _skeletons(paths, opened_steps, options, notes, run)
        before, after = _comparable(skeletons, options, notes)
        shared = {name: (tensor, after[name]) for name, tensor in before.items() if name in after}
        pairs = _without_aliases({name: pair for name, pair in shared.items() if pair[0].shape == pair[1].shape})
        run.progress.stage("comparing")
        changes = _measure(pairs.values(), options.threads, run)
        for checkpoint in (first, second):
            checkpoint.place.store.check_unchanged()
    notes.extend(note for opened in opened_steps for note in opened.notes if note.kind in ("warning", "assumption"))
    reshaped = {name: [list(a.shape), list(b.shape)] for name, (a, b) in shared.items() if a.shape != b.shape}
    moved = [change for change in changes.values() if change.largest]
    if moved and all(change.is_rounding for change in moved):
        notes.add("note", "rounding-only", "the values differ only by rounding to the narrower dtype")
    floats = [change for pair, change in changes.items() if all(tensor.dtype.is_floating_point for tensor in pair)]
    return DiffReport(
        first=describe(first),
        second=describe(second),
        identical=not moved and not reshaped and before.keys() == after.keys(),
        relative_change=sum(floats, Change()).relative if pairs else None,
        tensors=[_row(name, changes[pair]) for name, pair in pairs.items()],
        only_in_first=[name for name in before if name not in after],
        only_in_second=[name for name in after if name not in before],
        reshaped=reshaped,
        notes=list(notes),
    )


def _measure(pairs: Iterable[Pair], threads: int | None, run: Run) -> dict[Pair, Change]:
    """Read each distinct pair once, checking its checksums on the way."""
    changes = {pair: Change() for pair in pairs}
    total, done = sum(first.nbytes for first, _ in changes), 0

    def compare(first: Lazy, second: Lazy) -> Callable[[], None]:
        nonlocal done
        for box in first.blocks():
            run.group.check()
            changes[first, second].add(first.read(box), second.read(box))
            done += box.numel * first.dtype.itemsize
            run.progress.progress(min(done, total), total)
        first.release_all()
        return second.release_all

    run_jobs((Job(24 * pair[0].block_numel, partial(compare, *pair)) for pair in changes), run.group, threads)
    return changes


def _row(name: str, change: Change) -> TensorChange:
    return TensorChange(name, change.relative, change.largest if math.isfinite(change.largest) else None)


def _without_aliases(pairs: dict[str, Pair]) -> dict[str, Pair]:
    """A weight that is tied on both sides is listed once, under its first name."""
    names: dict[Pair, str] = {}
    for name, pair in pairs.items():
        names.setdefault(pair, name)
    return {name: pair for pair, name in names.items()}


def _open_steps(paths: Sequence[StrPath], options: DiffOptions, notes: Notes, run: Run) -> list[OpenedStep]:
    """--step applies to the sides that are run folders, and with two numbers gives each side its own."""
    wanted = options.steps_as_given()
    steps = (wanted[0], wanted[-1]) if isinstance(wanted, tuple) else (wanted, wanted)
    are_runs = [wanted is not None and not _is_hub_id(path) and bool(run.steps(path)) for path in paths]
    if not any(are_runs):
        note_ignored(options, ("step",), "neither side is a run folder", notes)
    return [
        _open_on_hub(os.fspath(path), options, run)
        if _is_hub_id(path)
        else run.open_one_step(path, replace(options, step=step if is_run else None))
        for path, step, is_run in zip(paths, steps, are_runs)
    ]


def _is_hub_id(path: StrPath) -> bool:
    return not looks_like_path(os.fspath(path)) and not os.path.lexists(path)


def _open_on_hub(repo: str, options: DiffOptions, run: Run) -> OpenedStep:
    """Every weight will be read, so the files go to the Hub's cache whole."""
    run.progress.stage(f"fetching {repo}")
    store = HubStore(repo, None, run.group.store)
    folder = Place(store, "")
    if not (weights := Base(folder, repo).weight_file_names):
        raise ModelError(f"{repo} has no weights at its top level. For a folder in it, pass hf://{repo}/FOLDER.")
    store.download_weights(weights)
    return run.open(Step(folder), options)


def _skeletons(
    paths: Sequence[StrPath], opened_steps: list[OpenedStep], options: DiffOptions, notes: Notes, run: Run
) -> list[Skeleton]:
    """Both sides under their names in memory. A side that has no config borrows the other's."""
    own = [None if options.raw else _own_base(path, opened, options, run) for path, opened in zip(paths, opened_steps)]
    if (fallback := own[0] or own[1]) is None:
        checkpoints = [opened.checkpoint() for opened in opened_steps]
        if options.merge and any(is_peft_key(name) for checkpoint in checkpoints for name in checkpoint.tensors):
            raise ModelError("--merge needs the model that the adapters were trained on. Pass it as --base.")
        if not options.raw:
            notes.add(
                "note",
                "stored-names",
                "neither side has a config and no --base is given, so tensors go by their stored names",
            )
        configs = [checkpoint.sidecars.json("adapter_config.json", in_run_folder=True) for checkpoint in checkpoints]
        if all(configs):
            _note_settings(scale_changes(*configs), notes)
        skeletons = [raw_skeleton(opened.checkpoint(), opened.notes) for opened in opened_steps]
    else:
        run.progress.stage("rebuilding the models")
        merges = options.merge or not all(any(map(is_peft_key, each.checkpoint().tensors)) for each in opened_steps)
        skeletons = [
            build_skeleton(
                _dequantised(opened.checkpoint()),
                base or fallback,
                options,
                opened.notes,
                drops_frozen=True,
                needs_alpha=merges,
            )
            for opened, base in zip(opened_steps, own)
        ]
    notes.extend(ignored_option_notes(max(skeletons, key=lambda side: bool(side.adapter)), options))
    return skeletons


def _dequantised(checkpoint: Checkpoint) -> Checkpoint:
    """A quantised model folder is read as it would be as a base."""
    if checkpoint.layout.is_pretrained and (model := Base(checkpoint.layout.folder, checkpoint.name)).weights.quantised:
        return replace(checkpoint, tensors=model.tensors, sections=dict.fromkeys(model.tensors, ""))
    return checkpoint


def _own_base(path: StrPath, opened: OpenedStep, options: DiffOptions, run: Run) -> Base | None:
    """A model folder is its own base, so that it can also supply the frozen weights under the other side's adapter."""
    checkpoint = opened.checkpoint()
    if options.base is not None:
        return run.bases.find(checkpoint, options, opened.notes)
    with suppress(ModelError):
        if checkpoint.layout.is_pretrained and (_is_hub_id(path) or checkpoint.place.path == run.place(path).path):
            return run.bases.open(path, None)
        return run.bases.find(checkpoint, options, opened.notes)
    return None


def _comparable(skeletons: list[Skeleton], options: DiffOptions, notes: Notes) -> list[dict[str, Lazy]]:
    """Each side's tensors. Two adapters are compared as they are, and one is merged to be compared with a model."""
    first, second = skeletons
    if first.adapter and second.adapter and not options.merge:
        if ("lora_alpha" in first.adapter.config) == ("lora_alpha" in second.adapter.config):
            _note_settings(scale_changes(first.adapter.config, second.adapter.config), notes)
        notes.add(
            "note",
            "adapters-compared",
            "the adapters' own tensors are compared; --merge compares the models that they make",
        )
        frozen = [*first.adapter.changed, *second.adapter.changed]
        states = [
            adapter.tensors | {name: adapter.weights[name] for name in frozen if name in adapter.weights}
            for adapter in (first.adapter, second.adapter)
        ]
    else:
        if not (first.adapter or second.adapter):
            note_ignored(options, ("merge",), "neither side holds an adapter", notes)
        models = [merged(side, options.threads) if side.adapter else side for side in skeletons]
        states = [model.weights | model.passthrough for model in models]
        configs = [model.architecture.parsed_config for model in models]
        _note_settings(model_differences(*configs), notes)
    for side, other, state in zip(skeletons, skeletons[::-1], states):
        state.update(_extras(side, other))
        side.base.fetch(state.values())
    return states


def _extras(side: Skeleton, other: Skeleton) -> dict[str, Lazy]:
    """Trained tensors outside the model, such as a value head. A model folder has them in files of their own."""
    named: dict[str, Lazy] = {}
    for path in other.extras.files | side.extras.files:
        file = side.checkpoint.place / path
        is_saved = side.checkpoint.layout.is_pretrained and file.is_file()
        tensors = read_files([file]).tensors if is_saved else side.extras.files.get(path, {})
        prefix = "" if path.startswith(EXTRA_FOLDER) else f"{file.parent.name}/"  # a pipeline's modules share names
        named |= {prefix + name: tensor for name, tensor in tensors.items()}
    return named


def _note_settings(changes: dict[str, tuple[object, object]], notes: Notes) -> None:
    if changes:
        listed = some(f"{name} {brief(old)} -> {brief(new)}" for name, (old, new) in changes.items())
        notes.add(
            "note", "config-differs", f"the configs differ, so equal weights would not make equal models: {listed}"
        )
