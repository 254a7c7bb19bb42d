"""`conversion.json`: where an output came from, what was decided, and the checksum of each file."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from zlib_ng.zlib_ng import crc32

from fsdp_convert.errors import VerificationError
from fsdp_convert.messages import cause, some
from fsdp_convert.version import VERSION

RECORD = "conversion.json"
FORMAT_VERSION = 1
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<])/(?:[^\s/]+/)+(?=[^\s/])")


@dataclass
class Record:
    """The file's fields. It holds no absolute path, since it is pushed with the model."""

    kind: str  # model, adapter, raw or resume
    source: dict[str, Any]  # name, writer, format, world_size, step, fingerprint, configs
    base: dict[str, Any] | None  # name; id and revision on the Hub, else None; license, license_name, license_link
    model_class: str | None
    dtype: str | None
    options: dict[str, Any]
    guessed_lora_alpha: float | None = None
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # path -> size, crc32
    notes: list[dict[str, str]] = field(default_factory=list)
    checks: list[dict[str, str]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="replace")


def library_versions() -> dict[str, str]:
    return {"fsdp-convert": VERSION} | {name: metadata.version(name) for name in ("torch", "transformers", "peft")}


def without_folders(text: str, known: Iterable[str] = ()) -> str:
    """`text` with each absolute path cut to its last part. `known` paths may hold spaces."""
    for path in sorted(known, key=len, reverse=True):
        if Path(path).is_absolute() and (name := Path(path).name):
            text = name.join(re.split(rf"(?<![\w.-]){re.escape(path)}", text))
    return _ABSOLUTE_PATH.sub("", text)


def file_entry(size: int, checksum: int) -> dict[str, Any]:
    return {"size": size, "crc32": f"{checksum:08x}"}


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    if not path.is_file():
        return None
    try:
        document = json.loads(path.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise VerificationError(f"{path} was written by a newer fsdp-convert. Upgrade to read it.")
        return _validated(Record(**{item.name: document[item.name] for item in fields(Record)}))
    except OSError as error:
        raise VerificationError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise VerificationError(f"{path} is damaged ({cause(error)}). Copy it again, or convert again.") from error


def _validated(record: Record) -> Record:
    if not all(isinstance(part, dict) for part in (record.source, record.options, record.base or {})):
        raise TypeError("source, options and base must be objects")
    if not record.files:
        raise ValueError("it lists no files")
    for name, entry in record.files.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{name} lies outside the folder")
        record.files[name] = file_entry(int(entry["size"]), int(entry["crc32"], 16))
    return record


def alpha_is_guessed(folder: Path, record: Record) -> bool:
    """Whether the adapter still carries the alpha that was made up for it."""
    if record.guessed_lora_alpha is None:
        return False
    try:
        return bool(
            json.loads((folder / "adapter_config.json").read_bytes())["lora_alpha"] == record.guessed_lora_alpha
        )
    except (OSError, ValueError, KeyError, TypeError):
        return True


def file_faults(folder: Path, record: Record, *, checksums: bool) -> list[str]:
    """How the folder differs from its record: in which files it has, their sizes, and perhaps their checksums."""
    found = (_fault(folder, name, entry, checksums) for name, entry in _binding(folder, record).items())
    return [fault for fault in found if fault]


def check_files(folder: Path, record: Record) -> int:
    """Compare the folder with its recorded checksums, and return how many files were compared."""
    if faults := file_faults(folder, record, checksums=True):
        raise VerificationError(
            f"{folder} is not what was written: {some(faults, 8)}. Copy those files again, or convert again."
        )
    return len(_binding(folder, record))


def _binding(folder: Path, record: Record) -> dict[str, dict[str, Any]]:
    """The recorded files, less an adapter config whose guessed alpha the user corrected, as the warning asked."""
    is_corrected = record.guessed_lora_alpha is not None and not alpha_is_guessed(folder, record)
    return {name: entry for name, entry in record.files.items() if not (is_corrected and name == "adapter_config.json")}


def _fault(folder: Path, name: str, entry: dict[str, Any], checksums: bool) -> str | None:
    path = folder / name
    try:
        if not path.is_file():
            return f"{name} is missing"
        if (size := path.stat().st_size) != entry["size"]:
            return f"{name} has {size:,} bytes, not {entry['size']:,}"
        return f"{name} fails its checksum" if checksums and _checksum(path) != int(entry["crc32"], 16) else None
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 20):
            checksum = crc32(block, checksum)
    return checksum
