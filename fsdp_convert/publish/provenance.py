"""Making the record of where an output came from."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.contents import digest_of
from fsdp_convert.options import OutputOptions, StrPath
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.record import (
    Record,
    file_entry,
    library_versions,
    without_folders,
)
from fsdp_convert.reports import Check
from fsdp_convert.storage.hub import looks_like_path
from fsdp_convert.tensors.dtypes import dtype_name

_PATHS = ("base", "tokenizer", "adapter_config", "names")
_DECISIVE = (
    *("base_revision", "select", "model_class", "adapter_name", "lora_alpha", "trust_remote_code", "strict"),
    *("merge", "raw", "dtype", "max_shard_size", "verify", "target", "weights_only", "subfolder", "frozen_from_base"),
)
_SETTINGS = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
)


def identify(checkpoints: Sequence[Checkpoint], options: OutputOptions) -> list[dict[str, Any]]:
    """The record's sources. They are taken before the weights are read, since training may replace those later."""
    sources = [_identify(checkpoint) for checkpoint in checkpoints]
    for source, weight in zip(sources, getattr(options, "weights", None) or ()):
        source["weight"] = weight
    return sources


def _identify(checkpoint: Checkpoint) -> dict[str, Any]:
    records = checkpoint.records
    configs = (records.find("config.json"), records.adapter_config(None))
    return {
        "name": checkpoint.name,
        "writer": checkpoint.writer,
        "format": checkpoint.contents.format,
        "world_size": checkpoint.contents.world_size,
        "step": checkpoint.step,
        "fingerprint": checkpoint.fingerprint(),
        "configs": digest_of(place.read() for place in configs if place)[:12],
    }


def recorded_options(options: OutputOptions) -> dict[str, Any]:
    """The options that decide what is written, and how far it is checked."""
    given = {name: getattr(options, name, None) for name in _DECISIVE}
    given["select"] = None if options.select is None else str(options.select)
    given |= {name: _recorded_path(value) for name in _PATHS if (value := getattr(options, name)) is not None}
    return {name: value for name, value in given.items() if value}


def _recorded_path(value: StrPath) -> str:
    """A Hub id as it is. A path or URL is private, so its name is kept with a digest of what it stands for."""
    text, path = os.fspath(value), Path(value).expanduser()
    if not path.exists():
        name = Path(text.partition("?")[0]).name
        return f"{name} ({digest_of([text])[:12]})" if looks_like_path(text) else text
    files = [path] if path.is_file() else [path / name for name in _SETTINGS]
    parts = [file.read_bytes() for file in files if os.access(file, os.R_OK)]
    if path.is_dir():  # two folders with the same settings can still hold other weights
        parts.append(os.fsencode(path.resolve()))
    return f"{path.resolve().name} ({digest_of(parts)[:12]})"


def make_record(
    plan: Plan, sources: list[dict[str, Any]], checksums: dict[str, int], options: OutputOptions, checks: list[Check]
) -> Record:
    """`sources` come from `identify`, and `checksums` are those of the written files."""
    skeleton = plan.skeleton
    base = None if skeleton.base.is_own_config else skeleton.base
    paths = [place.path for source in skeleton.sources for place in (source.place, source.place.parent)]
    paths += [base.name] if base else []
    paths += [
        str(Path(value).expanduser().absolute()) for name in _PATHS if (value := getattr(options, name)) is not None
    ]

    def published(finding: Any) -> dict[str, str]:
        return {key: without_folders(text, paths) for key, text in asdict(finding).items()}

    return Record(
        kind=plan.kind,
        source=sources[-1],
        base=base.describe() if base else None,
        model_class=skeleton.architecture.class_name or None,
        dtype=dtype_name(plan.dtype) if plan.dtype else None,
        options=recorded_options(options),
        files={path: file_entry(size, checksums[path]) for path, size in plan.file_sizes().items()},
        notes=[published(note) for note in skeleton.notes],
        checks=[published(check) for check in checks if check.name != "prompt"],
        versions=library_versions(),
        usage=plan.usage,
        library=skeleton.architecture.library,
        sources=sources if len(sources) > 1 else [],
    )
