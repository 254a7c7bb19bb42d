"""A `torch.Tensor` that stands for a lazy tensor, so that other libraries' code can be run on checkpoints."""

import itertools
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fsdp_convert.tensors import views
from fsdp_convert.tensors.computed import Materialised
from fsdp_convert.tensors.lazy import InMemory, Lazy, cast


def _slice(tensor: Lazy, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    start, end, _ = slice(start, end).indices(tensor.shape[dim])
    return views.narrow(tensor, dim % len(tensor.shape), start, max(0, end - start)) if step == 1 else None


def _split(tensor: Lazy, sizes: int | list[int], dim: int = 0) -> list[Lazy]:
    length = tensor.shape[dim]
    sizes = [min(sizes, length - at) for at in range(0, length, sizes)] if isinstance(sizes, int) else sizes
    starts = itertools.accumulate(sizes, initial=0)
    return [views.narrow(tensor, dim % len(tensor.shape), start, size) for start, size in zip(starts, sizes)]


def _select(tensor: Lazy, dim: int, index: int) -> Lazy:
    return views.select(tensor, dim % len(tensor.shape), index + tensor.shape[dim] * (index < 0))


def _stack(parts: list[Lazy], dim: int = 0) -> Lazy:
    dim %= len(parts[0].shape) + 1
    return views.concat([views.reshape(part, (*part.shape[:dim], 1, *part.shape[dim:])) for part in parts], dim)


_VIEWS: dict[str, Callable[..., Any]] = {
    "alias": lambda tensor: tensor,
    "detach": lambda tensor: tensor,
    "clone": lambda tensor, **_: tensor,
    "_to_copy": lambda tensor, dtype=None, **_: cast(tensor, dtype or tensor.dtype),
    "slice": _slice,
    "select": _select,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda tensor, dim=0: [_select(tensor, dim, index) for index in range(tensor.shape[dim])],
    "t": lambda tensor: views.transpose(tensor) if len(tensor.shape) == 2 else tensor,
    "transpose": views.transpose,
    "permute": lambda tensor, order: views.permute(tensor, [dim % len(order) for dim in order]),
    "cat": lambda parts, dim=0: views.concat(parts, dim % len(parts[0].shape)),
    "stack": _stack,
}
_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze"}
_FACTORIES = {"new_zeros", "new_ones", "new_empty", "new_full"}


def as_lazy(tensor: torch.Tensor) -> Lazy:
    return tensor.lazy if isinstance(tensor, Proxy) else InMemory(tensor)


def _on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(
        torch.Tensor, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), (args, kwargs)
    )
    return operator(*args, **kwargs)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@lru_cache(maxsize=256)
def _new_shape(operator: Any, shape: tuple[int, ...], *arguments: Any) -> tuple[int, ...]:
    """Cached, because a model of many experts asks the same question thousands of times."""
    return tuple(operator(torch.empty(shape, device="meta"), *arguments).shape)


class Proxy(torch.Tensor):
    """Rearranging it gives another proxy. Any other operation goes to `compute`, which by default defers it."""

    lazy: Lazy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, lazy: Lazy, device: torch.device | str = "cpu") -> "Proxy":
        proxy: Proxy = torch.Tensor._make_wrapper_subclass(
            cls, lazy.shape, dtype=lazy.dtype, device=torch.device(device)
        )
        proxy.lazy = lazy
        return proxy

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        operands = args[0] if isinstance(args[0], list | tuple) else args[:1]
        result = None
        if name in _FACTORIES:
            return operator(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if all(cls.may_defer(operand) for operand in operands):
            if name in _RESHAPES and operator._overloadname != "dtype" and not kwargs:
                result = views.reshape(
                    args[0].lazy, _new_shape(operator, args[0].lazy.shape, *map(_hashable, args[1:]))
                )
            elif name in _VIEWS:
                lazies = [*map(as_lazy, operands)]
                result = _VIEWS[name](lazies if operands is args[0] else lazies[0], *args[1:], **kwargs)
        if result is None:
            return cls.compute(operator, args, kwargs)
        device = kwargs.get("device") or operands[0].device
        return [cls(lazy, device) for lazy in result] if isinstance(result, list) else cls(result, device)

    @classmethod
    def may_defer(cls, operand: Any) -> bool:
        return True

    @classmethod
    def compute(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        if operator._schema.is_mutable:
            raise NotImplementedError(f"{operator} changes a tensor in place, which cannot be streamed")
        results, structure = tree_flatten(_on_meta(operator, args, kwargs))
        arguments = tree_map_only(torch.Tensor, as_lazy, (args, kwargs))
        nodes = [
            Materialised(str(operator), arguments, n, tuple(out.shape), out.dtype) for n, out in enumerate(results)
        ]
        return tree_unflatten([cls(node) for node in nodes], structure)


def trace(
    function: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]], tensors: Mapping[str, Lazy]
) -> dict[str, Lazy]:
    """What a function of state dicts would return, without reading any data."""
    with torch.no_grad():
        results = function({name: Proxy(tensor) for name, tensor in tensors.items()})
    return {name: as_lazy(tensor) for name, tensor in results.items()}
