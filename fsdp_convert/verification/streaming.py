"""Running a model whose weights stay on disk: each is read when an operation needs it, and then dropped."""

from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_convert.engine.workers import run_jobs
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.state import install
from fsdp_convert.messages import size_text
from fsdp_convert.ranks.group import Group
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import Lazy, cast
from fsdp_convert.tensors.proxy import Proxy

_ROWS_NUMEL = 1 << 19
_SMALL = 1 << 14  # tensors up to this size are simply loaded


def require_memory(size: int, what: str) -> None:
    if size > 1 << 28 and size > (free := psutil.virtual_memory().available):
        raise MemoryError(f"{what} needs {size_text(size)} of memory, and {size_text(free)} is free")


def _whole(tensor: Lazy) -> torch.Tensor:
    require_memory(tensor.nbytes, "one tensor")
    out = torch.empty(tensor.shape, dtype=tensor.dtype)
    for box in tensor.bands():
        tensor.fill(box, out[box.slices])
    return out


def _linear(inputs: torch.Tensor, weight: "Streamed", bias: torch.Tensor | None = None) -> torch.Tensor:
    rows, columns = weight.shape
    step, flat = max(1, _ROWS_NUMEL // columns), inputs.reshape(-1, columns).T.contiguous().detach()
    result = inputs.new_empty(rows, flat.shape[1])

    def read(row: int) -> Callable[[], object]:
        band = weight.lazy.read(Box((row, 0), (min(step, rows - row), columns)))
        return partial(torch.mm, band.to(result.device), flat, out=result[row : row + step])

    if rows <= step:
        read(0)()
    else:
        run_jobs(((8 * step * columns, partial(read, row)) for row in range(0, rows, step)), Group(), None)
    result = result.T.reshape(*inputs.shape[:-1], rows).contiguous()
    return result if bias is None else result + bias


def _embedding(indices: torch.Tensor, weight: "Streamed") -> torch.Tensor:
    distinct, positions = indices.unique(return_inverse=True)
    if distinct.numel() and not 0 <= distinct.min() <= distinct.max() < weight.shape[0]:
        raise IndexError("an index lies outside its embedding")
    rows = [weight.lazy.read(Box((row, 0), (1, weight.shape[1]))) for row in distinct.tolist()]
    return torch.cat(rows).to(weight.device)[positions]


class Streamed(Proxy):
    """Linear layers read their weight a band at a time, and embeddings only the rows that are looked up."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if len(args) > 1 and isinstance(args[1], cls) and args[1].ndim == 2 and not isinstance(args[0], cls):
                if function is torch.nn.functional.linear:
                    return _linear(*args, **kwargs)
                if function is torch.nn.functional.embedding and args[0].numel() and kwargs.get("max_norm") is None:
                    return _embedding(*args[:2])
            return function(*args, **kwargs)

    @classmethod
    def may_defer(cls, operand: Any) -> bool:
        return isinstance(operand, cls)

    @classmethod
    def compute(cls, operator: Any, args: Any, kwargs: Any) -> Any:
        devices = {id(leaf): leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        args, kwargs = tree_map_only(cls, lambda proxy: _whole(proxy.lazy).to(devices[id(proxy)]), (args, kwargs))
        return operator(*args, **kwargs)


def streamed_model(assembly: Assembly, device: torch.device) -> torch.nn.Module:
    """In float32, whatever is stored: sound models give NaN or a far worse loss in 16 bits on a CPU."""
    model, state = assembly.build()
    assembly.architecture.prepare_streaming(model)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if not buffer.is_meta:
            install(model, name, buffer.to(device))
    for name, tensor in state.items():
        wide = cast(tensor, torch.float32) if tensor.dtype in FLOATS else tensor
        install(model, name, wide.read().to(device) if wide.numel <= _SMALL else Streamed(wide, device))
    return model
