"""Element types, under the names that each file format gives them."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch

_LARGE_BYTES = 1 << 16
_ALIGNMENT = 64  # as torch has it; BLAS may sum in another order at another alignment

SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
STORAGE_NAMES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.complex64: "ComplexFloatStorage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
}
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_float(name: object) -> torch.dtype | None:
    return next((dtype for dtype in FLOATS if dtype_name(dtype) == name), None)


def is_lossy(source: torch.dtype, target: torch.dtype) -> bool:
    return source != target and target.itemsize <= source.itemsize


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
