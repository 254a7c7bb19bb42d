"""Running a model whose weights stay on disk: each is read when an operation needs it, and then dropped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_convert.distributed.group import Group, Stopped
from fsdp_convert.engine.workers import Job, run_jobs
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.example_input import call_library
from fsdp_convert.libraries.state import install
from fsdp_convert.messages import size_text
from fsdp_convert.storage.machine import available_memory
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy, cast
from fsdp_convert.tensors.proxy import Proxy

_ROWS_NUMEL = 1 << 19
_SMALL = 1 << 14  # tensors up to this size are loaded whole, and kept


def require_memory(size: int, what: str) -> None:
    if size > 1 << 28 and size > (free := available_memory()):
        raise MemoryError(f"{what} needs {size_text(size)} of memory, and {size_text(free)} is free")


def _whole(tensor: Lazy) -> torch.Tensor:
    require_memory(tensor.nbytes, "one tensor")
    out = torch.empty(tensor.shape, dtype=tensor.dtype)
    for box in tensor.blocks():
        tensor.fill(box, out[box.slices])
    return out


class _Sharing:
    """Ranks that run the same model in step. Each reads its own rows of a linear layer, and they swap the results."""

    def __init__(self, group: Group) -> None:
        self.group, self._is_in_step = group, True

    def rows(self, count: int) -> range:
        return range(count * self.group.rank // self.group.size, count * (self.group.rank + 1) // self.group.size)

    def exchange(self, step: object, part: Any) -> list[Any]:
        """Every rank's part. If one rank is at another step, all see that at once, and none exchanges again."""
        offers = self.group.gather((step, part)) if self._is_in_step else []
        self._is_in_step = bool(offers) and all(other == step for other, _ in offers)
        if not self._is_in_step:
            raise Stopped("The ranks fell out of step in a forward pass.")
        return [part for _, part in offers]


_SHARING: ContextVar[_Sharing | None] = ContextVar("sharing", default=None)


@contextmanager
def sharing_rows(group: Group) -> Iterator[None]:
    """Within a task: streamed models read a share of each linear layer. A rank that fails frees the others."""
    token = _SHARING.set(sharing := _Sharing(group))
    try:
        yield
    finally:
        _SHARING.reset(token)
        sharing.exchange("end", None)


def _product(weight: Lazy, rows: range, inputs: torch.Tensor) -> torch.Tensor:
    """`weight[rows] @ inputs`, a block at a time."""
    columns, result = weight.shape[1], inputs.new_empty(len(rows), inputs.shape[1])
    step = max(1, _ROWS_NUMEL // columns)

    def read(at: int) -> Callable[[], object]:
        block = weight.read(Box((rows.start + at, 0), (min(step, len(rows) - at), columns)))
        return partial(torch.mm, block.to(result.device), inputs, out=result[at : at + step])

    if len(rows) <= step:
        read(0)()
    else:
        # If the weight is still being written, wait for it in this thread, which alone can be interrupted.
        weight.read(Box((rows.stop - 1, columns - 1), (1, 1)))
        run_jobs((Job(8 * step * columns, partial(read, at)) for at in range(0, len(rows), step)), Group(), None)
    return result


def _linear(inputs: torch.Tensor, weight: "Streamed", bias: torch.Tensor | None = None) -> torch.Tensor:
    rows, columns = weight.shape
    flat, sharing = inputs.reshape(-1, columns).T.contiguous().detach(), _SHARING.get()
    result = _product(weight.lazy, sharing.rows(rows) if sharing else range(rows), flat)
    if sharing:
        result = torch.cat(sharing.exchange((rows, *flat.shape), result))
    result = result.T.reshape(*inputs.shape[:-1], rows).contiguous()
    return result if bias is None else result + bias


def _embedding(indices: torch.Tensor, weight: "Streamed") -> torch.Tensor:
    distinct, positions = indices.unique(return_inverse=True)
    rows = [weight.lazy.read(Box((row, 0), (1, weight.shape[1]))) for row in distinct.tolist()]
    return torch.cat(rows).to(weight.device)[positions]


def _fits_linear(inputs: torch.Tensor, weight: "Streamed") -> bool:
    return inputs.shape[-1:] == weight.shape[1:] and inputs.dtype == weight.dtype


def _fits_embedding(indices: torch.Tensor, weight: "Streamed") -> bool:
    return indices.numel() > 0 and bool(0 <= indices.min() <= indices.max() < weight.shape[0])


class Streamed(Proxy):
    """Linear layers read their weight a block at a time, and embeddings only the rows that are looked up.

    An input that does not fit goes to torch's own function, so that the error is the model's.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if len(args) > 1 and isinstance(args[1], cls) and args[1].ndim == 2 and not isinstance(args[0], cls):
                if function is torch.nn.functional.linear and _fits_linear(*args[:2]):
                    return _linear(*args, **kwargs)
                is_lookup = function is torch.nn.functional.embedding and kwargs.get("max_norm") is None
                if is_lookup and _fits_embedding(*args[:2]):
                    return _embedding(*args[:2])
            return call_library(function, *args, **kwargs)

    @classmethod
    def may_defer(cls, operand: Any) -> bool:
        return isinstance(operand, cls)

    @classmethod
    def compute(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        devices = {id(leaf): leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        args, kwargs = tree_map_only(cls, lambda proxy: _whole(proxy.lazy).to(devices[id(proxy)]), (args, kwargs))
        return call_library(operator, *args, **kwargs)


class _Small(Proxy):
    """Loaded at its first use, and from then on an ordinary tensor. Until then it need not have been written."""

    @cached_property
    def loaded(self) -> torch.Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.lazy.read().to(self.device)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.compute(function, args, kwargs or {})

    @classmethod
    def may_defer(cls, operand: Any) -> bool:
        return False

    @classmethod
    def compute(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(cls, lambda proxy: proxy.loaded, (args, kwargs))
        return call_library(operator, *args, **kwargs)


def streamed_model(spec: ModelSpec, device: torch.device) -> torch.nn.Module:
    """In float32, whatever is stored: sound models give NaN or a far worse loss in 16 bits on a CPU."""
    model, state = spec.build()
    if choose_experts := getattr(model, "set_experts_implementation", None):
        call_library(choose_experts, "eager")  # the others take all experts' weights at once
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if not buffer.is_meta:
            install(model, name, buffer.to(device))
    for name, tensor in state.items():
        wide = cast(tensor, torch.float32) if tensor.dtype in FLOATS else tensor
        is_loaded = wide.numel <= _SMALL and ".experts." not in name  # a short input reaches few of the experts
        install(model, name, (_Small if is_loaded else Streamed)(wide, device))
    return model
