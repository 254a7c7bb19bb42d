"""Element types, under the names that each file format gives them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from fsdp_convert.deferred import torch

_LARGE_BYTES = 1 << 16
_ALIGNMENT = 64  # as torch has it; BLAS may sum in another order at another alignment


@dataclass(frozen=True)
class ElementType:
    """A dtype as an index describes it, for which torch need not be imported."""

    name: str  # torch's
    itemsize: int
    safetensors_name: str | None = None
    storage_name: str | None = None  # in a `torch.save` file

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    @property
    def is_floating_point(self) -> bool:
        return "float" in self.name


ELEMENT_TYPES = {
    element.name: element
    for element in (
        ElementType("float64", 8, "F64", "DoubleStorage"),
        ElementType("float32", 4, "F32", "FloatStorage"),
        ElementType("float16", 2, "F16", "HalfStorage"),
        ElementType("bfloat16", 2, "BF16", "BFloat16Storage"),
        ElementType("float8_e4m3fn", 1, "F8_E4M3"),
        ElementType("float8_e5m2", 1, "F8_E5M2"),
        ElementType("float8_e8m0fnu", 1, "F8_E8M0"),
        ElementType("complex64", 8, "C64", "ComplexFloatStorage"),
        ElementType("int64", 8, "I64", "LongStorage"),
        ElementType("int32", 4, "I32", "IntStorage"),
        ElementType("int16", 2, "I16", "ShortStorage"),
        ElementType("int8", 1, "I8", "CharStorage"),
        ElementType("uint64", 8, "U64"),
        ElementType("uint32", 4, "U32"),
        ElementType("uint16", 2, "U16"),
        ElementType("uint8", 1, "U8", "ByteStorage"),
        ElementType("bool", 1, "BOOL", "BoolStorage"),
    )
}


def element_type(dtype: torch.dtype) -> ElementType:
    return ELEMENT_TYPES.get(name := dtype_name(dtype)) or ElementType(name, dtype.itemsize)


def named_element_type(name: str) -> ElementType | None:
    """What `torch.NAME` is, if it is a dtype. torch is asked only about the rare ones, whose names hold a width."""
    if name in ELEMENT_TYPES or not any(map(str.isdigit, name)):
        return ELEMENT_TYPES.get(name)
    return element_type(dtype) if isinstance(dtype := getattr(torch, name, None), torch.dtype) else None


class _Dtypes(Collection["torch.dtype"]):
    """A constant list of dtypes that does not import torch until it is used."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __iter__(self) -> Iterator[torch.dtype]:
        return (ELEMENT_TYPES[name].dtype for name in self.names)

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, torch.dtype) and dtype_name(dtype) in self.names

    def __len__(self) -> int:
        return len(self.names)


HALVES = _Dtypes("float16", "bfloat16")
FLOATS = _Dtypes(*HALVES.names, "float32", "float64")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_float(name: object) -> torch.dtype | None:
    return next((dtype for dtype in FLOATS if dtype_name(dtype) == name), None)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A CPU tensor for a block.

    torch asks glibc for aligned memory. Each thread then keeps the slivers that are cut off, so freed blocks cannot be
    joined or used again, and the heap grows with the number of threads.
    """
    if (size := prod(shape) * dtype.itemsize) < _LARGE_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = np.empty(size + _ALIGNMENT, dtype=np.uint8)
    offset = -memory.ctypes.data % _ALIGNMENT
    return torch.frombuffer(memory, dtype=dtype, count=prod(shape), offset=offset).view(shape)


class _Memory:
    """Shows a tensor's bytes to numpy. torch's own views each release the GIL, and threads then queue to regain it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor  # the array holds this object, and so keeps the memory alive
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (tensor.nbytes,),
            "data": (tensor.data_ptr(), False),
        }


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A writable view of a contiguous CPU tensor's memory."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError("only a contiguous CPU tensor has a view of its bytes")
    return np.asarray(_Memory(tensor)).data if tensor.nbytes else memoryview(bytearray())
