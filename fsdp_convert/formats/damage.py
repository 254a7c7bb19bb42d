"""Turning a file that cannot be parsed into a message that says what it really is."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import yaml

from fsdp_convert.errors import CheckpointError, ConversionError
from fsdp_convert.messages import cause, size_text, spans
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Unreadable

MAX_INDEX_BYTES = 1 << 30
MAX_JSON_BYTES = 512 << 20
MAX_YAML_BYTES = 1 << 20
MAX_JSON_DEPTH = 100
MAX_RANKS = 1 << 20
COPY_AGAIN = "Copy it again from where it was written, or use another step."


class Unfinished(CheckpointError):
    """A save that has no index, because it was interrupted or is still running."""


class Unsupported(CheckpointError):
    """Sound data in a form that cannot be read here."""


def unsupported(place: Place, key: str, kind: str) -> Unsupported:
    return Unsupported(
        f"{key} in {place} is a {kind}, which is unsupported: it is not a dense tensor, and may be quantised, sparse "
        "or on the meta device. Nothing in the file was run. Load it with the code that saved it, and save a state "
        "dict of plain tensors."
    )


def damaged(place: Place, fault: str, offset: int = 0) -> CheckpointError:
    start = place.read(0, min(place.size, 64))
    if start.startswith(b"version https://git-lfs"):
        return CheckpointError(f"{place} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if not start:
        return CheckpointError(f"{place} is empty: the save or the copy did not finish. {COPY_AGAIN}")
    if offset < place.size and not any(place.read(offset, min(place.size - offset, 512))):
        return CheckpointError(
            f"{place} is zero-filled: its space was reserved but its data never reached the disk, "
            f"as after a crash or an unfinished copy. {COPY_AGAIN}"
        )
    return CheckpointError(f"{place} is damaged: {fault}. {COPY_AGAIN}")


@contextmanager
def parsing(place: Place, offset: int = 0) -> Iterator[None]:
    """Report any error that is raised while untrusted bytes are parsed as damage to their file."""
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        raise damaged(place, f"it cannot be parsed ({cause(error)})", offset) from error


def readable_or_not(place: Place, describe: Callable[[], Lazy]) -> Lazy:
    """One tensor of a file. If it is unsound, the error waits, since the job may not need that tensor."""
    try:
        with parsing(place):
            return describe()
    except CheckpointError as error:
        return Unreadable(error)


def read_index(place: Place, offset: int = 0, length: int | None = None, limit: int = MAX_INDEX_BYTES) -> bytes:
    """Read a range that is parsed whole, such as a header or a pickle, unless it is implausibly large."""
    length = place.size if length is None else length
    if offset < 0 or length < 0 or offset + length > place.size:
        raise damaged(place, f"it ends at byte {place.size:,}, but its index needs {offset + length:,}")
    if length > limit:
        raise CheckpointError(
            f"{place} has {size_text(length)} to parse, beyond the limit of {size_text(limit)}, which no real run "
            f"reaches. {COPY_AGAIN}"
        )
    return place.read(offset, length)


def read_json(place: Place) -> dict[str, Any]:
    with parsing(place):
        document = json.loads(read_index(place, limit=MAX_JSON_BYTES))  # given bytes, json detects the encoding
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        _check_depth(document)
        return document


def read_json_or_nothing(place: Place) -> dict[str, Any]:
    """For a file that the weights do not depend on, and that may be absent or damaged."""
    with suppress(CheckpointError):
        return read_json(place) if place.is_file() else {}
    return {}


def read_yaml(place: Place) -> dict[str, Any]:
    with parsing(place):
        return dict(yaml.safe_load(read_index(place, limit=MAX_YAML_BYTES)))


def _check_depth(document: Any) -> None:
    """Libraries copy and print a config recursively, and run out of stack long before the JSON parser does."""
    level = [document]
    for _ in range(MAX_JSON_DEPTH):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep")


def missing_files(folder: Place, names: list[str], total: int, ranks: list[int]) -> CheckpointError:
    listed = ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]}"
    block = len(set(ranks)) > 1 and max(ranks) - min(ranks) + 1 == len(set(ranks))
    reason = (
        "A whole block of ranks is absent, which usually means that another node saved to its own disk."
        if block
        else "The save or the copy did not finish, or another node saved to its own disk."
    )
    of_ranks = f"; rank{'s' * (len(set(ranks)) > 1)} {spans(ranks)}" if ranks else ""
    return CheckpointError(
        f"{folder} is incomplete: {len(names)} of {total} shard files are missing ({listed}{of_ranks}). "
        f"{reason} Copy those files here, or run under torchrun on the training nodes."
    )


def inside(folder: Place, name: str, index: Place) -> Place:
    """A file that an index names, which must not lead out of the index's folder."""
    if name.startswith("/") or "\0" in name or {"..", ""} & set(name.split("/")):
        raise CheckpointError(
            f"{index} names the file {name!r}, which lies outside its folder. No trainer writes that, "
            "so the checkpoint is damaged or was tampered with. Get it again from a source that you trust."
        )
    return folder / name
