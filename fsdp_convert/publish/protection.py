"""Whether a folder may be written, or replaced."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from fsdp_convert.errors import OutputError, VerificationError
from fsdp_convert.messages import size_text
from fsdp_convert.publish.record import RECORD, read_record
from fsdp_convert.publish.staging import WORK_SUFFIX, is_mount

_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model.*\.(safetensors|bin)")
_PRECIOUS = re.compile(
    r".*\.distcp|shard-\d+-model-.*|.*_rank_?\d+\.(pt|bin)|pytorch_model_fsdp.*|optimizer(_\d+)?(\.pt|\.bin)?"
    r"|(pytorch_model_|checkpoint-|global_step_)\d+|\.git"
)


def contents(folder: Path) -> list[str]:
    try:
        return [
            path.name for path in folder.iterdir() if not path.name.endswith(WORK_SUFFIX) and path.name != "lost+found"
        ]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise OutputError(f"{folder} cannot be the output folder: {error.strerror}. Choose another -o.") from error


def protect_inputs(output: Path, inputs: Iterable[tuple[str, Path | None]]) -> None:
    """`inputs` are the paths that are read, each with what it is."""
    real = Path(os.path.realpath(output))
    for what, path in inputs:
        if path is not None and path.exists() and any(place.is_relative_to(real) for place in _places(path)):
            relation = "is" if path.resolve() == real else "contains"
            raise OutputError(f"The output {output} {relation} {what}, which is never replaced. Choose another -o.")


def _places(path: Path) -> Iterator[Path]:
    """Where a path leads, where it lies if it is a link, and where the links in it lead."""
    yield path.resolve()
    if path.is_symlink():
        yield path.parent.resolve() / path.name
    if path.is_dir() and os.access(path, os.R_OK):
        links = (entry for entry in path.iterdir() if entry.is_symlink() and entry.is_file())
        yield from (link.resolve() for link in links)


def protect_checkpoint(output: Path, checkpoint: Path | None) -> None:
    protect_inputs(output, [("the checkpoint", checkpoint)])
    if checkpoint is not None and Path(os.path.realpath(output)).is_relative_to(checkpoint.resolve()):
        raise OutputError(
            f"The output {output} lies inside the checkpoint, which is never written to, and would be "
            "deleted with it. Choose an -o outside it."
        )


def check_replaceable(output: Path, overwrite: bool) -> None:
    if not (names := contents(output)):
        return
    if not overwrite:
        raise OutputError(
            f"{output} already exists and is not empty. Pass --overwrite to replace it, --skip-existing to keep it "
            "if it is up to date, or choose another -o."
        )
    ours = _recorded_files(output)
    if not ours and not _is_model(names):
        reason = "is not a model folder"
    elif precious := next(_precious(output, ours), None):
        reason = f"holds {precious.relative_to(output)}, which is more than a model"
    else:
        return
    raise OutputError(
        f"{output} {reason}, so --overwrite does not replace it. Choose another -o, or delete it yourself."
    )


def _recorded_files(folder: Path) -> set[Path]:
    try:
        record = read_record(folder)
    except VerificationError:
        return set()
    return {folder / name for name in record.files} if record else set()


def _is_model(names: list[str]) -> bool:
    return bool({"config.json", "adapter_config.json"} & set(names)) and any(map(_WEIGHTS.fullmatch, names))


def _precious(folder: Path, ours: set[Path]) -> Iterator[Path]:
    """Training state, history, other models and other disks, at any depth."""
    for path in (folder / name for name in sorted(contents(folder))):
        if _PRECIOUS.fullmatch(path.name) and path not in ours:
            yield path
        elif path.is_dir() and not path.is_symlink():
            inner = contents(path)
            if is_mount(path.resolve()) or RECORD in inner or (_is_model(inner) and ours.isdisjoint(path.iterdir())):
                yield path
            yield from _precious(path, ours)


def check_space(output: Path, size: int) -> None:
    existing = next(folder for folder in (output.resolve(), *output.resolve().parents) if folder.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and usage.free < size:  # some network mounts report no sizes at all
        raise OutputError(
            f"{output} needs {size_text(size)}, and its disk has {size_text(usage.free)} free. "
            "Free some space, or choose another -o."
        )
