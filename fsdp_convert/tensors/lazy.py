"""The lazy tensor: a shape, a dtype, and a way to produce any box of it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

from fsdp_convert.deferred import torch
from fsdp_convert.storage.store import BLOCK_BYTES
from fsdp_convert.tensors.boxes import Box, Shape, blocks
from fsdp_convert.tensors.dtypes import ElementType, element_type, empty


class Lazy(ABC):
    """A subclass sets `shape`, and either `dtype` or `element`."""

    shape: Shape
    sources: tuple[Lazy, ...] = ()

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.element.dtype

    @cached_property
    def element(self) -> ElementType:
        return element_type(self.dtype)

    @abstractmethod
    def fill(self, box: Box, out: torch.Tensor) -> None:
        """Write a non-empty box into `out`, which may be strided and of another dtype.

        Views hand `out` on to their sources, so a value is rounded once, to the dtype that is finally wanted.
        """

    def release(self) -> Counter[str]:
        """Drop caches and finish checks, once no reader needs this node. Counts the chunks by how they were checked."""
        return Counter()

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        """A range of one dimension, as an expression that draws on fewer tensors. None if there is no such form.

        Without this, each expert that is cut out of a fused weight would depend on all the others.
        """
        return None

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.element.itemsize

    @property
    def block_numel(self) -> int:
        """How many elements are best read at once."""
        return max((source.block_numel for source in self.sources), default=BLOCK_BYTES // 4)

    @property
    def cuts(self) -> Sequence[int]:
        """The rows at which stored chunks begin, where that is known."""
        return ()

    def blocks(self) -> Iterator[Box]:
        return blocks(self.shape, self.block_numel, self.cuts)

    def read(self, box: Box | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        box = Box.whole(self.shape) if box is None else box
        out = empty(box.sizes, dtype or self.dtype)
        if box.numel:
            self.fill(box, out)
        return out

    def nodes(self) -> list[Lazy]:
        """This node and all beneath it, once each."""
        found, waiting = {self: None}, list(self.sources)
        while waiting:
            if (node := waiting.pop()) not in found:
                found[node] = None
                waiting += node.sources
        return list(found)

    def release_all(self) -> None:
        for node in self.nodes():
            node.release()


class Caching(Lazy):
    """A node whose blocks share tensors, which are kept until release. A pickle leaves them behind."""

    def __init__(self) -> None:
        self._cache: dict[Box | None, torch.Tensor] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())

    def release(self) -> Counter[str]:
        self._cache = {}
        return Counter()


class InMemory(Lazy):
    """A tensor that is already in memory, possibly in a wider dtype than the one that it stands for."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> None:
        self.tensor, self.shape, self.dtype = tensor.detach(), tuple(tensor.shape), dtype or tensor.dtype

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self.tensor[box.slices])


class Cast(Lazy):
    def __init__(self, source: Lazy, dtype: torch.dtype) -> None:
        self.sources, self.shape, self.dtype = (source,), source.shape, dtype

    @property
    def cuts(self) -> Sequence[int]:
        return self.sources[0].cuts

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        part = self.sources[0].narrowed(dim, start, size)
        return part and Cast(part, self.dtype)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        if out.dtype == self.dtype:
            self.sources[0].fill(box, out)
        else:
            out.copy_(self.read(box))


def cast(tensor: Lazy, dtype: torch.dtype) -> Lazy:
    return tensor if tensor.dtype == dtype else Cast(tensor, dtype)


def main_element_type(tensors: Iterable[Lazy]) -> ElementType | None:
    """The floating-point type that holds the most elements."""
    counts: Counter[ElementType] = Counter()
    for tensor in tensors:
        if tensor.element.is_floating_point:
            counts[tensor.element] += tensor.numel
    return counts.most_common(1)[0][0] if counts else None


def main_dtype(tensors: Iterable[Lazy]) -> torch.dtype | None:
    return element.dtype if (element := main_element_type(tensors)) else None
