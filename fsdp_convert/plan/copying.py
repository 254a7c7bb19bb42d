"""Listing and reading the files that lie beside a model's weights."""

import codecs
import json
from typing import Any

from fsdp_convert.checkpoint.file_names import LOADED_FOLDERS, FileKind, file_kind
from fsdp_convert.errors import CheckpointError
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

Files = dict[str, bytes]  # by their paths in the output
_LFS_POINTER = b"version https://git-lfs"


def json_bytes(document: Any) -> bytes:
    """A path that is not UTF-8 is written with JSON's escapes, which Python reads back as the same path."""
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def listed(folder: Place, *kinds: FileKind) -> list[str]:
    """The paths of these kinds in a folder. Only the subfolders that transformers reads are entered."""
    inner = [f"{name}/{file}" for name in LOADED_FOLDERS if name in folder.entries for file in (folder / name).files()]
    return [path for path in [*folder.files(), *inner] if file_kind(path) in kinds]


def read_files(folder: Place, paths: list[str], notes: Notes) -> Files:
    """A Git LFS pointer counts as an absent file. JSON loses its BOM, which transformers does not read."""
    files = {}
    for path in paths:
        data = (folder / path).read()
        if data.startswith(_LFS_POINTER):
            notes.add(
                "warning",
                "lfs-pointer",
                f"{folder / path} is a Git LFS pointer, and is left out. `git lfs pull` fetches it",
            )
        else:
            files[path] = data.removeprefix(codecs.BOM_UTF8) if path.endswith(".json") else data
    return files


def read_from_run(folder: Place, paths: list[str], checkpoint: Place, notes: Notes) -> Files:
    """Read files that came with a checkpoint, whose links must not bring a private file into the output."""
    roots = [root.resolve().parent for root in (folder.local, checkpoint.local) if root]
    for path in paths:
        target = local.resolve() if (local := (folder / path).local) else None
        is_cached = target and "blobs" in target.parts[-3:-1]  # the Hub's cache links to blobs/hash or blobs/xx/hash
        if target and roots and not is_cached and not any(map(target.is_relative_to, roots)):
            raise CheckpointError(
                f"{folder / path} is a link to a file outside the run's folder, which is not copied from a checkpoint "
                "unasked. If it is meant, pass its folder as --tokenizer."
            )
    return read_files(folder, paths, notes)
