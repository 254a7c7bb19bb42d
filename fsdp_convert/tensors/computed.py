"""Lazy tensors that calculate: the low-rank merge, DoRA's rescaling, means, and any operation on whole tensors."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_convert.tensors.boxes import Box, Shape
from fsdp_convert.tensors.lazy import Caching, InMemory, Lazy
from fsdp_convert.tensors.views import narrow


class _Prepared(Caching):
    """A node whose blocks all need one tensor, which is worked out once."""

    @abstractmethod
    def prepare(self) -> torch.Tensor: ...

    def prepared(self) -> torch.Tensor:
        with self._lock:
            if (kept := self._cache.get(None)) is None:
                kept = self._cache[None] = self.prepare()
            return kept


class LowRank(_Prepared):
    """`weight + scale * left @ right` in float32. Leading dimensions, if any, are experts."""

    def __init__(self, weight: Lazy, left: Lazy, right: Lazy, scale: float) -> None:
        super().__init__()
        if (*left.shape[:-1], right.shape[-1]) != weight.shape or left.shape[-1] != right.shape[-2]:
            raise ValueError(f"factors {list(left.shape)} and {list(right.shape)} do not give {list(weight.shape)}")
        self.sources, self.scale = (weight, left, right), scale
        self.shape, self.dtype = weight.shape, weight.dtype

    @property
    def block_numel(self) -> int:
        return self.sources[0].block_numel

    @property
    def cuts(self) -> Sequence[int]:
        return self.sources[0].cuts

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        weight, left, right = self.sources
        if len(self.shape) == 2:
            return None
        left = left if dim == len(self.shape) - 1 else narrow(left, dim, start, size)
        right = right if dim == len(self.shape) - 2 else narrow(right, dim, start, size)
        return LowRank(narrow(weight, dim, start, size), left, right, self.scale)

    def prepare(self) -> torch.Tensor:
        """The rows of `left`, and below them those of `right` transposed."""
        _, left, right = self.sources
        return torch.cat([left.read(dtype=torch.float32), right.read(dtype=torch.float32).mT], dim=-2)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        *experts, rows, columns = box.slices
        left, right = self.prepared()[tuple(experts)].split(list(self.shape[-2:]), dim=-2)
        block = self.sources[0].read(box, torch.float32)
        add_product = block.baddbmm_ if experts else block.addmm_
        out.copy_(add_product(left[..., rows, :], right[..., columns, :].mT, alpha=self.scale))


class Rescaled(_Prepared):
    """A matrix whose rows (`dim` 0) or columns (`dim` 1) are scaled to the given lengths."""

    def __init__(self, matrix: Lazy, lengths: Lazy, dim: int) -> None:
        super().__init__()
        if lengths.numel != matrix.shape[dim]:
            raise ValueError(f"{lengths.numel} magnitudes do not fit {list(matrix.shape)}")
        self.sources, self.dim, self.shape, self.dtype = (matrix, lengths), dim, matrix.shape, matrix.dtype

    def prepare(self) -> torch.Tensor:
        matrix, lengths = self.sources
        squares = torch.zeros(self.shape[self.dim], dtype=torch.float64)
        for box in matrix.blocks():
            squares[box.slices[self.dim]] += matrix.read(box, torch.float32).square_().sum(1 - self.dim)
        return (lengths.read(dtype=torch.float64).flatten() / squares.sqrt()).float()

    def fill(self, box: Box, out: torch.Tensor) -> None:
        factors = self.prepared()[box.slices[self.dim]].unsqueeze(1 - self.dim)
        out.copy_(self.sources[0].read(box, torch.float32).mul_(factors))


class Materialised(_Prepared):
    """One result of an ATen operator that has no streaming form. Its inputs are read whole."""

    def __init__(self, operator: str, arguments: Any, index: int, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.operator, self.arguments, self.index, self.shape, self.dtype = operator, arguments, index, shape, dtype
        self.sources = tuple(leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Lazy))

    def prepare(self) -> torch.Tensor:
        space, name, overload = self.operator.split(".")
        args, kwargs = tree_map_only(Lazy, lambda tensor: tensor.read(), self.arguments)
        results = getattr(getattr(getattr(torch.ops, space), name), overload)(*args, **kwargs)
        result: torch.Tensor = tree_leaves(results)[self.index]
        return result

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.copy_(self.prepared()[box.slices])


class Mean(Lazy):
    """Summed in float32, or wider if a source is, and rounded only as it is written to the caller's buffer."""

    def __init__(self, sources: Sequence[Lazy], weights: Sequence[float]) -> None:
        self.sources, self.shape = tuple(sources), sources[-1].shape
        self.dtype = reduce(torch.promote_types, (source.dtype for source in sources))
        # Equal weights become 1, so that a plain mean needs no products and has none of their rounding.
        self.factors = [weight / max(weights) for weight in weights]

    @property
    def block_numel(self) -> int:
        return super().block_numel // 2  # the sum and the next term are held at once

    @property
    def cuts(self) -> Sequence[int]:
        return self.sources[-1].cuts

    def narrowed(self, dim: int, start: int, size: int) -> Lazy | None:
        parts = [part for source in self.sources if (part := source.narrowed(dim, start, size))]
        return Mean(parts, self.factors) if len(parts) == len(self.sources) else None

    def fill(self, box: Box, out: torch.Tensor) -> None:
        wide = torch.promote_types(self.dtype, torch.float32)
        terms = ((source.read(box, wide), factor) for source, factor in zip(self.sources, self.factors))
        # Not `add_(alpha=)`, which may fuse the product in part of a block, so that values would depend on the box.
        total = reduce(torch.Tensor.add_, (term if factor == 1 else term.mul_(factor) for term, factor in terms))
        out.copy_(total.div_(sum(self.factors)))


def is_merged(tensor: Lazy) -> bool:
    """Whether an adapter's merge went into it, be that streamed or made by PEFT in memory."""
    return any(
        isinstance(node, LowRank) or (isinstance(node, InMemory) and node.shape == tensor.shape)
        for node in tensor.nodes()
    )
