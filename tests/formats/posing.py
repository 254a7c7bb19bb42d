"""Classes that pickle as another library's do, though that library is absent when the file is read."""

import contextlib
import sys
import types
from collections import namedtuple
from unittest import mock

import torch

LinearMMConfig = namedtuple("LinearMMConfig", "output grad_input grad_weight")


@contextlib.contextmanager
def posing(module: str, *classes: type):
    parts = module.split(".")
    modules = {name: types.ModuleType(name) for name in (".".join(parts[: n + 1]) for n in range(len(parts)))}
    for kind in classes:
        kind.__module__, kind.__qualname__ = module, kind.__name__
        setattr(modules[module], kind.__name__, kind)
    with mock.patch.dict(sys.modules, modules):
        yield


class _Wrapper(torch.Tensor):
    """A tensor without storage, whose data is in its attributes."""

    def __new__(cls, shape, **attributes):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        vars(wrapper).update(attributes)
        return wrapper

    def __init__(self, shape, **attributes):
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        """Saving only detaches, clones and views whole tensors."""
        return cls(arguments[0].shape, **vars(arguments[0]))


_NAMES = ["WeightWithDynamicFloat8CastTensor", "OptimState8bit", "OptimState4bit", "OptimStateFp8", "NF4Tensor"]
TORCHAO = {name: type(name, (_Wrapper,), {}) for name in _NAMES}


def as_torchao():
    return posing("torchao.imitated", LinearMMConfig, *TORCHAO.values())


def float8_weight(tensor: torch.Tensor) -> torch.Tensor:
    return TORCHAO["WeightWithDynamicFloat8CastTensor"](
        tensor.shape,
        _tensor=tensor,
        _linear_mm_config=LinearMMConfig(None, None, None),
        _dtype=torch.float8_e4m3fn,
        _precomputed_scale=torch.tensor(3.0),
    )


def packed_weight(tensor: torch.Tensor) -> torch.Tensor:
    """Of a class that cannot be read, though one of its attributes looks like the weight."""
    return TORCHAO["NF4Tensor"](tensor.shape, _tensor=tensor, scale=2.0)
