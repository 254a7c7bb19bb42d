"""The records of a `.metadata` pickle: each chunk's box, and each blob's file, offset and length.

There is one of each for every tensor on every rank, so they are scanned in bulk and kept in columns. Python pickles
equal records to equal bytes. A regular expression therefore only cuts a run of records into fragments, and the
unpickler reads each distinct fragment once. Whatever does not fit the expressions is left to the unpickler.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fsdp_convert.formats.contents import integers, text
from fsdp_convert.formats.damage import Unsupported
from fsdp_convert.formats.unpickle import Stub, UnknownReference, Unpickler
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Indices

_BLOCK_BYTES = 8 << 20
_MAX_ITEM_BYTES = 4 << 20  # read ahead, so that no opcode lies across two blocks
_RUN_BYTES = 1 << 16  # a pickle's frame, whose header ends any run of records
_SCRATCH = 1 << 40  # where a fragment's own memo entries go, beyond the reach of any reference

_TOKENS = {
    b"GET": rb"(?:j....|h.)",
    b"NEW": rb"\)\x81\x94}\x94\(",  # an object of the class on the stack, and the start of its attributes
    b"INT": rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f]|\x8a\x06.....[\x00-\x7f])",
    b"TEXT": rb"\x8c.[ -~]*\x94",
}
_SIZE = rb"GET (?: INT{1,3}[\x85-\x87]\x94 | \) | \( INT+ t\x94 ) \x85\x94R\x94"


def _records(pattern: bytes) -> re.Pattern[bytes]:
    for name, token in _TOKENS.items():
        pattern = pattern.replace(name, token)
    return re.compile(pattern + rb"|(.+)", re.DOTALL | re.VERBOSE)


def _cut(records: re.Pattern[bytes], data: bytes, at: int) -> tuple[list[list[bytes]], int]:
    """The adjacent records at `at`, as a column for each group, and their length. The last group takes the rest."""
    window, width = data[at : at + _RUN_BYTES], records.groups + 1
    cells = records.split(window)
    rest = cells[-2] if window else None
    end = len(cells) - width * bool(rest) - 1
    return [cells[group:end:width] for group in range(1, width - 1)], len(window) - len(rest or b"")


_CHUNK = _records(rb"( GET NEW GET %b GET %b ub )" % (_SIZE, _SIZE))
_BLOB = _records(
    rb"( GET NEW GET (?:GET|TEXT) )"  # MetadataIndex: fqn,
    rb"( GET (?:INT|N) (?:GET %b)? ub )"  # index, and offset unless the blob is no tensor
    rb"( GET NEW GET GET GET )"  # _StorageInfo: relative_path,
    rb"( INT )"  # offset,
    rb"( GET INT (?:GET (?:N|\]\x94 GET a))? ub )" % _SIZE  # length, and transform_descriptors
)


class Numbers(dict[Any, int]):
    """Gives each distinct key the next number."""

    def __missing__(self, key: Any) -> int:
        self[key] = number = len(self)
        return number


class BlobColumns:
    """Turns the attributes of a blob's two records into numbers. One checkpoint's indexes share the numbering."""

    def __init__(self, folder: Place) -> None:
        self.names, self.starts, self.files = Numbers(), Numbers(), Numbers()
        self.folder, self.is_compressed = folder, False

    def name(self, key: dict[str, Any]) -> int:
        return self.names[key["fqn"]]

    def start(self, key: dict[str, Any]) -> int:
        return self.starts[key.get("offset")]

    def file(self, blob: dict[str, Any]) -> int:
        return self.files[text(blob["relative_path"])]

    def length(self, blob: dict[str, Any]) -> int:
        if transforms := blob.get("transform_descriptors"):
            if (names := " and ".join(transforms)) != "stream.zstd/1":
                raise Unsupported(
                    f"{self.folder} was saved through {names}, and only zstd can be undone here. "
                    "Load it with the code that saved it, and save it plainly."
                )
            self.is_compressed = True
        return integers([blob["length"]])[0]

    def table(self, storage_data: dict[Any, Any]) -> Indices:
        """A row for each blob, in the order listed: its name, start, file, offset and length."""
        tables: list[Any] = [[]]
        for key, blob in storage_data.items():
            if isinstance(key, _Scanned):
                tables += [key.rows, []]
            else:
                key, blob = key.state, blob.state
                offset = integers([blob["offset"]])[0]
                tables[-1].append((self.name(key), self.start(key), self.file(blob), offset, self.length(blob)))
        return np.concatenate([np.asarray(rows, dtype=np.int64).reshape(-1, 5) for rows in tables])


@dataclass(eq=False)
class _Scanned:
    """Stands in `storage_data` for a run of blobs."""

    rows: Indices


class _Misfit(Exception):
    """Bytes that matched an expression are not the record that it stands for."""


class _Fragments(dict[bytes, Any]):
    """What each distinct form of one part of a record means."""

    def __init__(self, memo: dict[int, Any], template: bytes, fields: str, meaning: Callable[[Stub], Any]) -> None:
        """`template` completes a fragment to an object, whose attributes' names must match the expression `fields`."""
        self._memo, self._template, self._fields, self._meaning = memo, template, re.compile(fields), meaning
        self._memo_sizes: dict[bytes, int] = {}

    def __missing__(self, fragment: bytes) -> Any:
        unpickler, data = Unpickler(), self._template % fragment
        unpickler.memo, unpickler.memo_size = self._memo, _SCRATCH
        try:
            unpickler.run(data, 0, len(data))
            (record,) = unpickler.stack
            if not self._fields.fullmatch(" ".join(record.state)):
                raise ValueError("it has other attributes")
            self[fragment] = self._meaning(record)
        except Exception as error:
            raise _Misfit from error
        self._memo_sizes[fragment] = unpickler.memo_size - _SCRATCH
        return self[fragment]

    def read(self, column: Sequence[bytes]) -> tuple[list[Any], int]:
        """The meanings of these fragments, and how many memo entries they make in all."""
        return list(map(self.__getitem__, column)), sum(map(self._memo_sizes.__getitem__, column))


def _integers(tokens: Sequence[bytes]) -> Indices:
    """Each token is an opcode, a length if that is LONG1, and a little-endian number."""
    cells = np.array(tokens, dtype="S10").view(np.uint8).reshape(-1, 10)
    numbers: Indices = np.where(cells[:, :1] == 0x8A, cells[:, 2:], cells[:, 1:9]).view("<i8")[:, 0]
    return numbers


class _Scanner:
    """Takes over from an unpickler after it has read one record, for as long as more of that kind follow."""

    def __init__(self, unpickler: Unpickler, columns: BlobColumns) -> None:
        self._unpickler, memo = unpickler, unpickler.memo
        unpickler.pause_after = frozenset(("ChunkStorageMetadata", "_StorageInfo"))
        self._chunks = _Fragments(memo, b"%b", "offsets sizes", lambda chunk: chunk)
        rest = b"cany\nrecord\n}(%b"
        self._blob_parts = (
            _Fragments(memo, b"%bub", "fqn", lambda key: columns.name(key.state)),
            _Fragments(memo, rest, "index( offset)?", lambda key: columns.start(key.state)),
            _Fragments(memo, b"%bNub", "relative_path offset", lambda blob: columns.file(blob.state)),
            _Fragments(memo, rest, "length( transform_descriptors)?", lambda blob: columns.length(blob.state)),
        )

    def scan(self, data: bytes, at: int) -> int:
        """Read the run of records at `at`, if the unpickler has just paused before one, and return where it ends."""
        last = self._unpickler.stack[-1] if self._unpickler.stack else None
        if not isinstance(last, Stub) or last.kind not in self._unpickler.pause_after:
            return at
        scan = self._scan_blobs if last.kind == "_StorageInfo" else self._scan_chunks
        try:
            return at + scan(data, at)
        except _Misfit:
            self._unpickler.pause_after -= {last.kind}
            return at

    def _scan_chunks(self, data: bytes, at: int) -> int:
        """Equal chunks become one shared object."""
        (fragments,), length = _cut(_CHUNK, data, at)
        chunks, memo_size = self._chunks.read(fragments)
        self._unpickler.stack += chunks
        self._unpickler.memo_size += memo_size
        return length

    def _scan_blobs(self, data: bytes, at: int) -> int:
        (names, starts, files, offsets, lengths), length = _cut(_BLOB, data, at)
        if not length:
            return 0
        read = [part.read(column) for part, column in zip(self._blob_parts, (names, starts, files, lengths))]
        rows = np.empty((len(names), 5), dtype=np.int64)
        rows.T[[0, 1, 2, 4]], rows[:, 3] = [numbers for numbers, _ in read], _integers(offsets)
        self._unpickler.stack += (_Scanned(rows), None)
        self._unpickler.memo_size += sum(memo_size for _, memo_size in read)
        return length


def read_metadata(index: Place, columns: BlobColumns, digest: str, *, scan: bool = True) -> tuple[Any, str]:
    """Unpickle a `.metadata` file a block at a time. Also returns `digest`, extended by the file's bytes."""
    unpickler, hashed = Unpickler(), hashlib.sha256(digest.encode())
    scanner = _Scanner(unpickler, columns) if scan else None
    data, at = b"", 0
    try:
        for offset in range(0, index.size, _BLOCK_BYTES):
            hashed.update(block := index.read(offset, min(_BLOCK_BYTES, index.size - offset)))
            data, at = b"" if unpickler.is_done else data[at:] + block, 0
            stop = len(data) - _MAX_ITEM_BYTES * (offset + len(block) < index.size)
            while at < stop and not unpickler.is_done:
                at = unpickler.run(data, at, stop)
                at = scanner.scan(data, at) if scanner else at
    except UnknownReference:
        if not scan:
            raise
        # The scanner keeps no memo entries, and a later record has referred to one. Sound files do so only rarely.
        return read_metadata(index, columns, digest, scan=False)
    if not unpickler.is_done:
        raise ValueError("it is cut short")
    return unpickler.stack.pop(), hashed.hexdigest()
