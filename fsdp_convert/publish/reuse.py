"""What can be used again: an output that is up to date, and the finished shards of an interrupted run."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from enum import Enum
from pathlib import PurePosixPath
from typing import Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.contents import digest_of
from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import some
from fsdp_convert.options import ABOUT_AN_ADAPTER, ABOUT_THE_MODEL, LEVELS, OutputOptions, ResumeOptions
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.provenance import identify, recorded_options
from fsdp_convert.publish.record import RECORD, Record, file_faults, library_versions, read_record
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_ABOUT_CHECKS = ("verify", "strict", "prompt", "device")
_ABOUT_THE_RUN = (
    *("output", "overwrite", "skip_existing", "step", "threads", "distributed", "push_to_hub", "private", "branch"),
    *("idle_timeout", "on_report", "last"),
)
_DEPTH = 3  # of the folders in a checkpoint that can hold shards


class Verdict(Enum):
    UP_TO_DATE = "up to date"
    UNCHECKED = "the same files, but checked less than is now asked"


def judge_existing(output: Place, sources: Sequence[Checkpoint], options: OutputOptions, notes: Notes) -> Verdict | str:
    """Whether `output` is these checkpoints converted with these options, or else why it is not."""
    try:
        record = read_record(output)
    except VerificationError:
        return f"its {RECORD} cannot be read"
    if record is None:
        return f"it has no {RECORD}"
    if reason := _other_source(record, identify(sources, options)):
        return reason
    if (record.kind == "resume") != isinstance(options, ResumeOptions):
        return "it was written by another command"
    wanted, (idle, why_idle) = recorded_options(options), _idle_options(record)
    decisive = {*wanted, *record.options} - {*idle, *_ABOUT_CHECKS}
    if changed := sorted(name for name in decisive if wanted.get(name) != record.options.get(name)):
        return f"it differs in {_flags(changed)}"
    if faults := file_faults(output, record, checksums=False):
        return some(faults)
    if _needs_checks(record, options):
        return Verdict.UNCHECKED
    defaults = {item.name: item.default for item in fields(options)}
    if given := [name for name in idle if getattr(options, name, None) != defaults.get(name)]:
        notes.add(
            "warning" if "peft" in given else "note", "option-ignored", f"{_flags(given)}: no effect, since {why_idle}"
        )
    return Verdict.UP_TO_DATE


def _other_source(record: Record, sources: list[dict[str, Any]]) -> str | None:
    recorded = record.sources or [record.source]
    pairs = list(zip(recorded, sources))
    if len(recorded) != len(sources) or any(
        old.get(key) != new[key] for old, new in pairs for key in ("fingerprint", "step")
    ):
        return "it was made from another checkpoint"
    if any(old.get("weight") != new.get("weight") for old, new in pairs):
        return "it differs in --weights"
    if any(old.get("configs", new["configs"]) != new["configs"] for old, new in pairs):
        return "the checkpoint's config.json or adapter_config.json has changed"
    return None


def _idle_options(record: Record) -> tuple[tuple[str, ...], str]:
    """The options that cannot change an output of this kind, and why."""
    if record.options.get("raw"):
        return (*ABOUT_THE_MODEL, *ABOUT_AN_ADAPTER, "tokenizer"), "--raw builds no model"
    if record.kind == "model" and not record.options.get("merge"):
        return (*ABOUT_AN_ADAPTER, "peft"), "the checkpoint holds a full model and no adapter"
    return (("max_shard_size",), "an adapter is one file") if record.kind == "adapter" else ((), "")


def _needs_checks(record: Record, options: OutputOptions) -> bool:
    default = "forward" if record.kind == "model" else "tensors"
    done, wanted = record.options.get("verify", default), getattr(options, "verify", None) or default
    is_stricter = options.strict and not record.options.get("strict")
    return done not in LEVELS[LEVELS.index(wanted) :] or is_stricter or bool(getattr(options, "prompt", None))


def _flags(names: list[str]) -> str:
    return some("--for" if name == "target" else f"--{name.replace('_', '-')}" for name in names)


def plan_key(plan: Plan, sources: list[dict[str, Any]], options: OutputOptions) -> str | None:
    """Equal for two runs only if they write the same bytes. None if a change to an input could go unnoticed."""
    base = plan.skeleton.base
    files = [file for source in plan.skeleton.sources for file in _checkpoint_files(source.place)]
    if not base.hub and not base.is_own_config:
        files += _files(base.folder, depth=0)
    if any(file.modified is None for file in files):
        return None
    ignored = (*_ABOUT_CHECKS, *_ABOUT_THE_RUN)
    facts = [
        library_versions(),
        sources,
        [(file.path, file.size, file.modified) for file in files],
        base.hub and base.hub.commit,
        {item.name: getattr(options, item.name) for item in fields(options) if item.name not in ignored},
        {name: value for name, value in recorded_options(options).items() if name not in ignored},
        [(sink.path, sink.size, [(entry.name, entry.tensor.dtype) for entry in sink.entries]) for sink in plan.sinks],
    ]
    side_files = (data for _, data in sorted(plan.side_files.items()))
    return digest_of([json.dumps(facts, default=str, sort_keys=True), *side_files])[:32]


def _checkpoint_files(place: Place) -> Iterator[Place]:
    """A file that was named as the checkpoint can be one rank's, with the other ranks' beside it."""
    if not place.is_file():
        return _files(place, _DEPTH)
    return (file for file in _files(place.parent, depth=0) if file.name.endswith(PurePosixPath(place.name).suffix))


def _files(folder: Place, depth: int) -> Iterator[Place]:
    yield from (folder / name for name in folder.files())
    for name in folder.folders() if depth else ():
        yield from _files(folder / name, depth - 1)
