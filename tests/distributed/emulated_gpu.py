"""A device that computes on the CPU but, like a GPU, rejects operations that mix its tensors with the CPU's.

Registering it cannot be undone, so only a forked process may call `install`.
"""

import importlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from fsdp_convert.engine import devices

IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
DEVICE = torch.device("privateuseone", 0)
aten = torch.ops.aten
_FACTORIES = (aten.empty, aten.empty_strided, aten.arange, aten.zeros, aten.ones, aten.full, aten.scalar_tensor)
_MAY_MIX = (aten.copy_, aten.index, aten.index_put, aten.index_put_)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm)
_LIBRARIES = []  # a library's kernels last only as long as it does


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    after_product = None

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    def tolist(self):
        return self.on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):
            return NotImplemented
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if operator.overloadpacket not in _MAY_MIX and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        given = {id(getattr(tensor, "on_cpu", tensor)): tensor for tensor in tensors}
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.on_cpu, (args, kwargs or {}))
        target = kwargs.get("device") or DEVICE
        result = operator(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        if operator.overloadpacket in _PRODUCTS:
            cls.after_product(result)
        if target.type == "cpu":
            return result
        return tree_map_only(torch.Tensor, lambda out: given[id(out)] if id(out) in given else cls(out), result)


def _create(operator, *args, **kwargs):
    return OnDevice(operator(*args, **kwargs | {"device": "cpu"}))


def _copy(source, target, non_blocking=False):
    getattr(target, "on_cpu", target).copy_(getattr(source, "on_cpu", source))
    return target


def install(fault=None):
    """Have the product choose this device. Each matrix product on it logs its precision, and goes through `fault`."""

    def after_product(result):
        with Path("products.log").open("a") as log:
            print(torch.backends.cuda.matmul.fp32_precision, file=log)
        if fault:
            fault(result)

    with suppress(ImportError):  # PEFT imports it, and it must not take this device for a real one
        importlib.import_module("bitsandbytes")
    backend_registration._setup_privateuseone_for_python_backend()
    _LIBRARIES.append(library := torch.library.Library("aten", "IMPL"))
    for packet in _FACTORIES:
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if any(argument.name == "device" for argument in operator._schema.arguments):
                library.impl(operator, partial(_create, operator), "PrivateUse1")
    library.impl(aten._copy_from.default, _copy, "PrivateUse1")
    OnDevice.after_product = staticmethod(after_product)
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    devices.choose_device = lambda choice, *_: devices.CPU if choice == "cpu" else DEVICE
