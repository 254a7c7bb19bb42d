"""What every file format is read into."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Unreadable

KeyPath = tuple[str | int, ...]


@dataclass
class Contents:
    """A saved state dict, with its nesting flattened to dotted keys. No tensor's values have been read yet."""

    place: Place
    format: str  # for display only
    world_size: int = 1
    digest: str = ""  # of the format's index, which in a torch.save file holds every tensor's checksum
    has_whole_shapes: bool = True  # False if shapes are inferred from the shards, so that a lost last shard is unseen
    keeps_order: bool = False  # True if `tensors` is in the order of the state dict that was saved
    index_files: list[Place] = field(default_factory=list)  # written after the shards, such as `.metadata`
    shard_files: list[Place] = field(default_factory=list)  # the files that hold the data
    tensors: dict[str, Lazy] = field(default_factory=dict)
    values: dict[str, Callable[[], Any]] = field(default_factory=dict)  # everything else, each read when called
    archives: dict[str, Callable[[], Any]] = field(default_factory=dict)  # each value of a DCP, as an `Archive`
    paths: dict[str, KeyPath] = field(default_factory=dict)  # how keys were nested, where that is known
    foreign: dict[str, str] = field(default_factory=dict)  # key -> the class that could not be read
    ragged: set[str] = field(default_factory=set)  # unsharded tensors whose shape or dtype differs between ranks
    rounded: dict[str, Lazy] = field(default_factory=dict)  # the 16-bit copies that some master weights have
    lacks_masters: bool = False  # training kept master weights, and only their 16-bit copies can be read

    def path(self, key: str) -> KeyPath:
        return self.paths.get(key, (key,))

    def require(self, keys: Iterable[str]) -> None:
        """Raise now the error that reading one of these tensors would raise later, if the index shows one."""
        for key in keys:
            if isinstance(tensor := self.tensors.get(key), Unreadable):
                raise tensor.error


def digest_of(parts: Iterable[bytes | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="replace") if isinstance(part, str) else part)
    return digest.hexdigest()


def integers(values: Sequence[Any]) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or not all(type(value) is int and 0 <= value < 1 << 62 for value in values):
        raise ValueError("a size or an offset is not a natural number")
    return tuple(values)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value
