"""The identity of a conversion's input: every file and option on which the output depends.

Equal identities show that two conversions write the same bytes. Unequal ones show nothing, since a file may only have
been copied, so the output is then compared with the plan. Covering a file too many therefore costs only time.
"""

import json
import os
import posixpath
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from fsdp_convert.checkpoint.adapters import adapter_names
from fsdp_convert.checkpoint.base import Base, hub_of, open_repo
from fsdp_convert.checkpoint.bases import Bases
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.file_names import LOADED_FOLDERS, TOKENIZER_KINDS, FileKind, file_kind
from fsdp_convert.checkpoint.lora_settings import logged_settings
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.errors import CheckpointError, ConversionError
from fsdp_convert.formats.contents import digest_of
from fsdp_convert.options import OutputOptions, ResumeOptions, StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.storage.hub import HubStore, looks_like_path
from fsdp_convert.storage.remote import open_place
from fsdp_convert.storage.store import LocalStore, Place

# The files beside the weights that an output is made from. They are small, and trainers often write them again.
_SIDECARS = {
    *TOKENIZER_KINDS,
    *(FileKind.CONFIG, FileKind.OTHER_CONFIG, FileKind.PROCESSOR, FileKind.CODE, FileKind.LICENCE),
}
_MAX_SIDECAR_BYTES = 64 << 20  # a larger one is told by its version
_NEVER_READ = {FileKind.LOG, FileKind.HIDDEN}
_TENSOR_FILES = {FileKind.WEIGHTS, FileKind.SHARD, FileKind.TORCH_FILE}


@dataclass(frozen=True)
class Identity:
    digest: str
    sources: list[dict[str, Any]]  # as conversion.json lists them
    options: dict[str, Any]  # the given ones that affect the output, with a name and a digest in place of each path


def identify(checkpoints: Sequence[Checkpoint], options: OutputOptions, bases: Bases) -> Identity:
    """Call this before the inputs are read, so that a change in between shows the next time. No weights are read."""
    sources = [_source(checkpoint) for checkpoint in checkpoints]
    given = options.given(affecting="output")
    for source, weight in zip(sources, given.get("weights", ())):
        source["weight"] = weight
    given = json.loads(json.dumps(given, default=str))  # as the record will hold them
    given |= {name: _path_option(name, path) for name, path in options.paths().items()}
    has_base = not given.get("raw") or options.base is not None
    base_files = [_base(checkpoint, options, bases) for checkpoint in checkpoints] if has_base else []
    return Identity(_digest([sources, given, base_files, isinstance(options, ResumeOptions)]), sources, given)


def model_files(checkpoint: Checkpoint) -> list[Place]:
    """The files that every save of this model writes anew."""
    return [*checkpoint.contents.shard_files, *checkpoint.contents.index_files]


def write_mark(file: Place) -> str:
    """Tells one write of a file from the next. A copy that keeps the file's time has the same mark."""
    return _digest([file.name, file.size, file.modified or _version(file)])[:8]


def sidecar_files(folder: Place) -> list[Place]:
    """Those of a folder that also holds much else, such as a run's. sentence-transformers numbers its subfolders."""
    has_modules = "modules.json" in folder.entries
    inner = [name for name in folder.folders() if name in LOADED_FOLDERS or (has_modules and name[0].isdigit())]
    paths = [*folder.files(), *(f"{name}/{file}" for name in inner for file in (folder / name).files())]
    return [folder / path for path in paths if file_kind(path) in _SIDECARS]


def _source(checkpoint: Checkpoint) -> dict[str, Any]:
    own = model_files(checkpoint)
    has_lora = any("lora" in name.lower() for name in checkpoint.tensors)
    logged = logged_settings(checkpoint.sidecars) if has_lora else []
    return {
        "name": checkpoint.name,
        "writer": checkpoint.writer,
        "format": checkpoint.contents.format,
        "world_size": checkpoint.contents.world_size,
        "step": checkpoint.step,
        "fingerprint": _digest([checkpoint.contents.digest, _versions(own, checkpoint.place)]),
        "configs": _digest([_versions(_other_files(checkpoint) - set(own), checkpoint.place), logged]),
        "writes": " ".join(map(write_mark, own)),
    }


def _other_files(checkpoint: Checkpoint) -> set[Place]:
    """The step's files, and those that it shares with its run. A step that is one file lies among other steps."""
    sidecars = checkpoint.sidecars
    beside = (folder / name for folder in sidecars.folders for name in folder.files())
    files = {*Step(checkpoint.place).files(), *checkpoint.optimizer_files}
    files.update(file for file in beside if file_kind(file.name) not in _TENSOR_FILES)
    files.update(file for folder in sidecars.side_folders() for file in sidecar_files(folder))
    files.update(filter(None, map(sidecars.adapter_config, adapter_names(list(checkpoint.tensors)))))
    return {file for file in files if file_kind(file.name) not in _NEVER_READ}


def _base(checkpoint: Checkpoint, options: OutputOptions, bases: Bases) -> object:
    """Its name counts too, since an adapter's config repeats that."""
    if options.base is None:
        base = bases.find(checkpoint, options, Notes())
    else:
        base = bases.open(options.base, options.base_revision, options.subfolder)
    return None if base.is_own_config else [_base_files(link, options.subfolder) for link in base.chain]


def _base_files(base: Base, subfolder: str | None) -> object:
    if hub := hub_of(base.named_folder):
        return base.name, hub.commit
    folders = {base.named_folder, *(part.folder for part in base.parts(subfolder) if part.whole)}
    return base.name, _versions({file for folder in folders for file in Step(folder).files()}, base.named_folder)


def _path_option(name: str, path: StrPath) -> str:
    """A Hub id with its commit. A path or a URL is private, so only its last part is kept."""
    text = os.fspath(path)
    with suppress(ConversionError):  # the conversion reports that, if it needs the option
        place = open_repo(text, None, LocalStore()) if name == "tokenizer" else open_place(text, LocalStore())
        if isinstance(place.store, HubStore):
            return f"{text} ({place.store.commit[:12]})"
        if place.is_file():
            return f"{place.name} ({_digest(_checksum(place))[:12]})"
        if place.entries:
            weights = [place / file for file in place.files() if file_kind(file) is FileKind.WEIGHTS]
            # diffusers keeps an adapter's config inside its weights file.
            files = [*sidecar_files(place), *(weights if name == "adapter_config" else [])]
            return f"{place.name} ({_digest(_versions(files, place))[:12]})"
    return PurePosixPath(text.partition("?")[0]).name if looks_like_path(text) else text


def _versions(files: Iterable[Place], root: Place) -> dict[str, object]:
    paths = {posixpath.relpath(file.path, root.path): file for file in files}
    return {path: _checksum(file) if file_kind(path) in _SIDECARS else _version(file) for path, file in paths.items()}


def _checksum(file: Place) -> object:
    with suppress(CheckpointError):
        if file.size <= _MAX_SIDECAR_BYTES:
            return digest_of([file.read()])
    return _version(file)


def _version(file: Place) -> object:
    """An object's ETag, or a local file's size, time and ctime. No program can set a ctime back.

    DCP keeps a checksum beside each chunk, and collecting those would take a million reads for a thousand ranks.
    """
    if (version := file.version) is None or version.tag is None:
        return uuid.uuid4().hex  # nothing can show that it is unchanged
    return version.size, version.tag, version.changed


def _digest(value: object) -> str:
    return digest_of([json.dumps(value, default=str, sort_keys=True)])[:32]
