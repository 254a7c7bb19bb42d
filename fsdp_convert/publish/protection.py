"""Whether a destination may be written, and what becomes of the files that it already holds."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from fsdp_convert.checkpoint.file_names import (
    ENTRY_POINTS,
    PRETRAINED_FILE,
    SHARD_FILE,
    read_by_loaders,
)
from fsdp_convert.errors import OutputError, VerificationError
from fsdp_convert.messages import size_text
from fsdp_convert.publish.record import RECORD, file_fault, read_record
from fsdp_convert.storage.store import Place

WORK_SUFFIX = ".fsdp-convert"
_RENAMED = ".replaced"
_TRAINING_OR_HISTORY = re.compile(
    r"pytorch_model_fsdp.*|optimizer(_\d+)?(\.pt|\.bin)?|(pytorch_model_|checkpoint-|global_step_)\d+"
    r"|trainer_state\.json|\.git|" + SHARD_FILE.pattern
)


def contents(folder: Place) -> list[str]:
    """What a folder holds now, other than work folders."""
    try:
        names = [path.name for path in folder.local.iterdir()] if folder.local else list(folder.snapshot().entries)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise OutputError(f"{folder} cannot be the output folder: {error.strerror}. Choose another -o.") from error
    return [name for name in names if not name.endswith(WORK_SUFFIX) and name != "lost+found"]


def files_under(folder: Place) -> set[str]:
    """The relative path of each file there now, outside the folder's own stage. A link or a mount is one file."""

    def walk(inner: Place) -> Iterator[str]:
        for name, is_folder in _entries(inner).items():
            if not is_folder:
                yield name
            elif inner.path != folder.path or name not in (WORK_SUFFIX, "lost+found"):
                yield from (f"{name}/{path}" for path in walk(inner / name))

    return set(walk(folder.snapshot()))


def _entries(folder: Place) -> dict[str, bool]:
    """Whether each entry is a folder to descend into."""
    if folder.local is None:
        return {name: size is None for name, size in folder.entries.items()}
    try:
        return {
            path.name: path.is_dir() and not path.is_symlink() and not path.is_mount()
            for path in folder.local.iterdir()
        }
    except FileNotFoundError:
        return {}


def protect_input(output: Place, what: str, place: Place) -> None:
    """Refuse an output that is, or contains, something that the conversion reads."""
    real = _real(output)
    if any(path.is_relative_to(real) for path in _locations(place)):
        relation = "is" if _real(place) == real else "contains"
        raise OutputError(f"The output {output} {relation} {what}, which is never replaced. Choose another -o.")


def protect_checkpoint(output: Place, checkpoint: Place) -> None:
    protect_input(output, "the checkpoint", checkpoint)
    if _real(output).is_relative_to(_real(checkpoint)):
        raise OutputError(
            f"The output {output} lies inside the checkpoint, which is never written to, and would be "
            "deleted with it. Choose an -o outside it."
        )


def _real(place: Place) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(place.local) if place.local else str(place))


def _locations(place: Place) -> Iterator[PurePosixPath]:
    """Where a path leads, where it lies if it is a link, and where the links in it lead."""
    if (path := place.local) is None:
        yield _real(place)
    elif path.exists():
        found = [path.resolve(), *([path.parent.resolve() / path.name] if path.is_symlink() else [])]
        if path.is_dir() and os.access(path, os.R_OK):
            found += [entry.resolve() for entry in path.iterdir() if entry.is_symlink() and entry.is_file()]
        yield from map(PurePosixPath, found)


@dataclass(frozen=True)
class Replacement:
    """What becomes of each file of a destination when a new output is published there."""

    leaving: list[str] = field(default_factory=list)  # the old model's
    renamed: dict[str, str] = field(default_factory=dict)  # the user's, which would collide with the new model or mix
    kept: list[str] = field(default_factory=list)


def require_replaceable(output: Place, overwrite: bool) -> None:
    """Refuse a destination that holds anything, or with `overwrite`, one that is not just a model's folder."""
    if not (names := contents(output)):
        return
    if not overwrite:
        raise OutputError(
            f"{output} already exists and is not empty. Pass --overwrite to replace it, --skip-existing to keep it "
            "if it is up to date, or choose another -o."
        )
    recorded = _recorded_files(output)
    if not recorded and not _is_model(names):
        reason = "is not a model folder"
    elif found := next(_more_than_a_model(files_under(output) - recorded, recorded), None):
        reason = f"holds {found}, which is more than a model"
    else:
        return
    raise OutputError(
        f"{output} {reason}, so --overwrite does not replace it. Choose another -o, or delete it yourself."
    )


def plan_replacement(output: Place, arriving: dict[str, dict[str, Any]]) -> Replacement:
    """`arriving` is the new record's files. Where the old model has a record, nothing that it omits is deleted."""
    present, recorded, now = files_under(output), _recorded_files(output), output.snapshot()
    loaded = set(read_by_loaders(present, arriving))
    leaving = present & recorded if recorded else loaded
    leaving |= {
        name
        for name in present - leaving
        if name in arriving and not file_fault(now / name, arriving[name], checksum=True)
    }
    in_the_way = loaded | {
        str(path) for name in arriving for path in (PurePosixPath(name), *PurePosixPath(name).parents)
    }
    renamed: dict[str, str] = {}
    for name in sorted(present & in_the_way - leaving):
        renamed[name] = name + _RENAMED
        while renamed[name] in present:
            renamed[name] += _RENAMED
    return Replacement(sorted(leaving), renamed, sorted(present - leaving - renamed.keys()))


def _recorded_files(folder: Place) -> set[str]:
    try:
        record = read_record(folder.snapshot())
    except VerificationError:
        return set()
    return {*record.files, RECORD} if record else set()


def _is_model(names: list[str]) -> bool:
    has_config = any(name in ENTRY_POINTS and name != RECORD for name in names)
    return has_config and any(map(PRETRAINED_FILE.fullmatch, names))


def _more_than_a_model(others: set[str], recorded: set[str]) -> Iterator[str]:
    """Training state, history and other models. They show that -o names a run's folder, or a project's."""
    folders: defaultdict[PurePosixPath, list[str]] = defaultdict(list)
    for path in map(PurePosixPath, sorted(others)):
        yield from (str(part) for part in [*path.parents[::-1], path] if _TRAINING_OR_HISTORY.fullmatch(part.name))
        folders[path.parent].append(path.name)
    ours = {PurePosixPath(), *(PurePosixPath(name).parent for name in recorded)}
    yield from (
        str(path) for path, names in folders.items() if path not in ours and (RECORD in names or _is_model(names))
    )


def check_space(folder: Path, size: int, instead: str = "choose another -o") -> None:
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and usage.free < size:  # some network mounts report no sizes at all
        raise OutputError(
            f"{folder} needs {size_text(size)}, and its disk has {size_text(usage.free)} free. "
            f"Free some space, or {instead}."
        )
