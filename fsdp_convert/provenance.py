"""The record of where an output came from, and whether an existing output is still the wanted one."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.contents import digest_of
from fsdp_convert.errors import VerificationError
from fsdp_convert.findings import Check, Notes
from fsdp_convert.options import OutputOptions
from fsdp_convert.plan.plan import Plan
from fsdp_convert.publish.record import Record, file_entry, library_versions, read_record, without_folders
from fsdp_convert.tensors.dtypes import dtype_name

if TYPE_CHECKING:
    from fsdp_convert.skeleton.skeleton import Skeleton

_PATHS = ("base", "tokenizer", "adapter_config")
_DECISIVE = (
    *("base_revision", "select", "model_class", "adapter_name", "lora_alpha", "trust_remote_code", "strict"),
    *("merge", "raw", "dtype", "max_shard_size", "verify", "target", "weights_only"),
)


def _recorded_options(options: OutputOptions) -> dict[str, Any]:
    """The options that decide what is written. A local path is kept as its name and a digest."""
    recorded = {name: value for name in _DECISIVE if (value := getattr(options, name, None)) not in (None, False)}
    for name in _PATHS:
        if (value := getattr(options, name)) is not None:
            path = Path(value).expanduser()
            identity = path.read_bytes() if path.is_file() else os.fsencode(path.resolve())
            recorded[name] = (
                f"{path.resolve().name} ({digest_of([identity])[:12]})" if path.exists() else os.fspath(value)
            )
    return recorded


def is_up_to_date(output: Path, checkpoint: Checkpoint, options: OutputOptions) -> bool:
    try:
        record = read_record(output)
    except VerificationError:
        return False
    return (
        record is not None
        and (record.source.get("fingerprint"), record.options) == (checkpoint.fingerprint(), _recorded_options(options))
        and (record.kind == "resume") == hasattr(options, "target")
        and all(
            (output / name).is_file() and (output / name).stat().st_size == entry["size"]
            for name, entry in record.files.items()
        )
    )


def make_record(
    checkpoint: Checkpoint,
    plan: Plan,
    skeleton: "Skeleton | None",
    checksums: dict[str, int],
    options: OutputOptions,
    notes: Notes,
    checks: list[Check],
) -> Record:
    base = skeleton.base if skeleton and not skeleton.base.is_own_config else None
    paths = [checkpoint.place.path, checkpoint.place.parent.path, *([base.name] if base else [])]
    paths += [os.fspath(value) for name in _PATHS if (value := getattr(options, name)) is not None]

    def published(finding: Any) -> dict[str, str]:
        return {key: without_folders(text, paths) for key, text in asdict(finding).items()}

    return Record(
        kind=plan.kind,
        source={
            "name": checkpoint.name,
            "writer": checkpoint.writer,
            "format": checkpoint.contents.format,
            "world_size": checkpoint.contents.world_size,
            "step": checkpoint.step,
            "fingerprint": checkpoint.fingerprint(),
        },
        base=base.describe() if base else None,
        model_class=skeleton.blueprint.class_name if skeleton else None,
        dtype=dtype_name(plan.dtype) if plan.dtype else None,
        options=_recorded_options(options),
        guessed_lora_alpha=skeleton.adapter.guessed_alpha if skeleton and skeleton.adapter else None,
        files={path: file_entry(size, checksums[path]) for path, size in plan.file_sizes().items()},
        notes=[published(note) for note in notes],
        checks=[published(check) for check in checks if check.name != "prompt"],
        versions=library_versions(),
    )
