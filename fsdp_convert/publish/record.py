"""`conversion.json`: where an output came from, what was decided, and the checksum of each file."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from zlib_ng.zlib_ng import crc32

from fsdp_convert.errors import CheckpointError, VerificationError
from fsdp_convert.messages import cause, counted, some
from fsdp_convert.reports import Check
from fsdp_convert.storage.remote import without_password
from fsdp_convert.storage.store import Place, parallel_map
from fsdp_convert.version import VERSION

RECORD = "conversion.json"
FORMAT_VERSION = 1
_PLACEHOLDER = re.compile(r"\{output\}|\{base(\d*)\}")
# The start of an absolute path or of a bucket's URL, up to its last part.
_FOLDERS = re.compile(r"((?<![\w.:/<])/|\b(?!https?:)\w+:///?)(?:[^\s/]+/)+(?=[^\s/])")


@dataclass
class Record:
    """The file's fields. It holds no absolute path, since it is pushed with the model.

    A new field needs a default, because the files that earlier releases wrote lack it.
    """

    kind: str  # model, adapter, raw or resume
    source: dict[str, Any]  # name, writer, format, world_size, step; digests: fingerprint, configs, writes
    base: dict[str, Any] | None  # name; id and revision on the Hub, else None; license, license_name, license_link
    model_class: str | None
    dtype: str | None
    options: dict[str, Any]
    guessed_lora_alpha: float | None = None
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # path -> size, crc32
    notes: list[dict[str, str]] = field(default_factory=list)
    checks: list[dict[str, str]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    library: str | None = None  # the one that loads the output, as the Hub names it
    usage: list[str] = field(default_factory=list)  # lines of Python, with {output} and {base} for those two's names
    sources: list[dict[str, Any]] = field(default_factory=list)  # of an average: each as `source`, with its weight
    identity: str | None = None  # a digest of every input and option on which the files depend
    rounding: str | None = None  # nearest or stochastic

    def to_bytes(self) -> bytes:
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="replace")


def library_versions() -> dict[str, str]:
    return {"fsdp-convert": VERSION} | {name: metadata.version(name) for name in ("torch", "transformers", "peft")}


def without_folders(text: str, known: Iterable[str] = ()) -> str:
    """`text` with no password, and only the last part of a path or a bucket's URL. `known` paths may hold spaces."""
    for path in sorted(known, key=len, reverse=True):
        if Path(path).is_absolute() and (name := Path(path).name):
            text = name.join(re.split(rf"(?<![\w.-]){re.escape(path)}", text))
    return _FOLDERS.sub("", without_password(text))


def filled_in(usage: list[str], output: str, bases: list[str]) -> list[str]:
    """Lines of usage with code in place of `{output}`, of `{base}`, and of `{base1}` for an adapter's own base."""
    return [
        _PLACEHOLDER.sub(lambda match: output if match[1] is None else bases[int(match[1] or 0)], line)
        for line in usage
    ]


def file_entry(size: int, checksum: int) -> dict[str, Any]:
    return {"size": size, "crc32": f"{checksum:08x}"}


def read_record(folder: Place) -> Record | None:
    """The folder's record, or None if it has none."""
    file = folder / RECORD
    if not file.is_file():
        return None
    try:
        document = json.loads(file.read())
        if document["format_version"] > FORMAT_VERSION:
            raise VerificationError(f"{file} was written by a newer fsdp-convert. Upgrade to read it.")
        known = {item.name for item in fields(Record)}
        return _validated(Record(**{name: value for name, value in document.items() if name in known}))
    except CheckpointError as error:
        raise VerificationError(str(error)) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise VerificationError(f"{file} is damaged ({cause(error)}). Copy it again, or convert again.") from error


def _validated(record: Record) -> Record:
    if not all(isinstance(part, dict) for part in (record.source, record.options, record.base or {})):
        raise TypeError("source, options and base must be objects")
    if not all(isinstance(line, str) for line in record.usage):
        raise TypeError("usage must be lines of text")
    if not record.files:
        raise ValueError("it lists no files")
    for name, entry in record.files.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{name} lies outside the folder")
        record.files[name] = file_entry(int(entry["size"]), int(entry["crc32"], 16))
    return record


def alpha_is_guessed(folder: Place, record: Record) -> bool:
    """Whether the adapter still carries the alpha that was made up for it."""
    if record.guessed_lora_alpha is None:
        return False
    try:
        config = json.loads((folder / "adapter_config.json").read())
        return bool(config["lora_alpha"] == record.guessed_lora_alpha)
    except (CheckpointError, ValueError, KeyError, TypeError):
        return True


def file_faults(folder: Place, record: Record, *, checksums: bool) -> list[str]:
    """How the folder differs from its record: in which files it has, their sizes, and perhaps their checksums."""
    entries = _binding(folder, record)
    faults = parallel_map(
        lambda name: file_fault(folder / name, entries[name], checksum=checksums), entries, waits=checksums
    )
    return [f"{name} {fault}" for name, fault in zip(entries, faults) if fault]


def check_files(folder: Place, record: Record) -> Check:
    """Compare the folder with its recorded checksums."""
    if faults := file_faults(folder, record, checksums=True):
        raise VerificationError(
            f"{folder} is not what was written: {some(faults, 8)}. Copy those files again, or convert again."
        )
    return Check("files", "passed", f"{counted(len(_binding(folder, record)), 'file')} as written")


def _binding(folder: Place, record: Record) -> dict[str, dict[str, Any]]:
    """The recorded files, less an adapter config whose guessed alpha the user corrected, as the warning asked."""
    is_corrected = record.guessed_lora_alpha is not None and not alpha_is_guessed(folder, record)
    return {name: entry for name, entry in record.files.items() if not (is_corrected and name == "adapter_config.json")}


def file_fault(file: Place, entry: dict[str, Any], *, checksum: bool) -> str | None:
    """How a file differs from its entry in a record, if it does."""
    try:
        if not file.is_file():
            return "is missing"
        if file.size != entry["size"]:
            return f"has {file.size:,} bytes, not {entry['size']:,}"
        return "fails its checksum" if checksum and _checksum(file) != int(entry["crc32"], 16) else None
    except CheckpointError as error:
        return f"cannot be read ({cause(error.__cause__ or error)})"


def _checksum(file: Place) -> int:
    checksum, buffer = 0, memoryview(bytearray(min(file.size, file.store.block_bytes)))
    for offset in range(0, file.size, file.store.block_bytes):
        block = buffer[: file.size - offset]
        file.store.read_into(file.path, offset, [block])
        checksum = crc32(block, checksum)
    return checksum
