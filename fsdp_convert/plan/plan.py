"""The `Plan`, as frozen data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Entry:
    name: str
    tensor: Lazy
    offset: int
    is_parameter: bool  # a buffer may hold infinities, as masks and bounds do


@dataclass(frozen=True)
class Sink:
    """A file whose offsets are known before any tensor is read."""

    path: str
    size: int
    entries: tuple[Entry, ...]

    def frame(self, checksums: Sequence[int]) -> list[tuple[int, bytes]]:
        """All the bytes that are not tensors, each with its offset, given the entries' checksums."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plan:
    kind: str  # model, adapter, raw or resume
    sinks: tuple[Sink, ...]
    side_files: dict[str, bytes]
    unused: dict[str, str]  # each stored tensor that is not written, with the reason
    dtype: torch.dtype | None  # of most weights
    is_rounded: bool = False
    usage: list[str] = field(default_factory=list)  # lines of Python that use the output; {output} is its path

    @property
    def size(self) -> int:
        return sum(self.file_sizes().values())

    def file_sizes(self) -> dict[str, int]:
        return {sink.path: sink.size for sink in self.sinks} | {
            path: len(data) for path, data in self.side_files.items()
        }

    def tensors(self) -> list[Lazy]:
        return [entry.tensor for sink in self.sinks for entry in sink.entries]
