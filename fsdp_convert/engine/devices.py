"""Which device runs a model, and running it there so that a faulty GPU costs nothing but time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fsdp_convert.distributed.group import Group, Result
from fsdp_convert.distributed.launch import started_by_training, under_torchrun
from fsdp_convert.errors import ModelError, UsageError
from fsdp_convert.messages import cause, size_text
from fsdp_convert.reports import Notes

CPU = torch.device("cpu")
_USABLE = 0.9  # of the free memory; the rest is for activations and the libraries' work space


def run_on_device(check: Callable[[torch.device], Result], choice: str, group: Group, notes: Notes) -> Result:
    """Run `check(device)` on the chosen device in full float32, and again on the CPU if it raises on a GPU.

    `auto` is the CPU, since a short input is bound by reading the weights, which a GPU would only have to copy too.
    Even a mismatch is retried, so that only the CPU can refuse an output. `check` must let its errors through.
    """
    with _full_precision():
        try:
            if choice == "cuda" and (device := choose_device(choice, group)) != CPU:
                return check(device)
        except Exception as error:
            notes.add("note", "gpu-fallback", f"a check failed on the GPU ({cause(error)}), so it ran on the CPU")
        return check(CPU)


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turn off TF32, and its like on CPUs, for a while. Its rounding makes a correct merge look wrong."""
    backends: Any = torch.backends
    with ExitStack() as restore:
        if hasattr(backends, "fp32_precision"):  # from torch 2.9, where reading the older flags can raise
            cudnn, mkldnn = backends.cudnn, backends.mkldnn
            for operation in (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
                restore.callback(_restore_precision, operation, operation.fp32_precision)
                operation.fp32_precision = "ieee"
        else:
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            backends.cudnn.allow_tf32 = False
        yield


def _restore_precision(operation: Any, precision: str) -> None:
    """An operation that inherited its precision from the global setting goes on inheriting it."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


def check_device(choice: str, group: Group) -> None:
    """Refuse a choice that cannot be met, without touching a GPU."""
    if choice != "cuda":
        return
    if not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU and a CUDA build of torch, and this has none. Use --device cpu.")
    if group.local_size > torch.cuda.device_count():
        raise UsageError(f"{group.local_size} ranks share {torch.cuda.device_count()} GPUs. Start one rank a GPU.")


def choose_device(choice: str, group: Group, needed: int = 0) -> torch.device:
    """This rank's GPU if it works and has room, and otherwise the CPU, or an error if `choice` is `cuda`.

    `needed` is the memory that the model will take.
    """
    check_device(choice, group)
    has_own_gpu = torch.cuda.is_available() and group.local_size <= torch.cuda.device_count()
    if choice == "cpu" or not has_own_gpu:
        return CPU
    if choice == "auto" and started_by_training():  # the script may need all of its GPU at its next step
        return CPU
    device = torch.device("cuda", _own_gpu(group))
    if choice == "auto":
        return CPU if _obstacle(device, needed) else device
    if obstacle := _obstacle(device, needed):
        raise ModelError(f"{device} cannot hold the model: {obstacle}. Use --device cpu, or free the GPU.")
    return device


def common_device(group: Group, choice: str, needed: int) -> torch.device:
    """Within a task: each rank's GPU if all ranks can use theirs, since a sharded model needs one kind of device."""
    with group.in_step():
        device = choose_device(choice, group, needed)
    return CPU if CPU in group.gather(device) else device


def _own_gpu(group: Group) -> int:
    """The index of this rank's GPU. A rank of torchrun that works alone still takes its own, unless it set another."""
    if group.local_size > 1:
        return group.local_rank
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if under_torchrun() else 0
    return current or local_rank % torch.cuda.device_count()


def _obstacle(device: torch.device, needed: int) -> str | None:
    """Why the GPU cannot be used, if it cannot."""
    try:
        if needed > _USABLE * (free := _free_memory(device)):
            return f"it needs {size_text(needed)}, and {size_text(free)} is free"
        torch.ones(1, device=device).sum().item()  # fails in exclusive mode, and where torch has no kernels for it
    except Exception as error:  # not all of CUDA's errors are a RuntimeError: DeferredCudaCallError is not
        return cause(error)
    return None


def _free_memory(device: torch.device) -> int:
    """In bytes, with those that this process could reuse."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # Asking CUDA takes a context, and with it memory that a training run on this GPU may need. NVML is optional.
    with suppress(Exception):
        total = torch.cuda.get_device_properties(device).total_memory
        return total - torch.cuda.device_memory_used(device) + cached
    return torch.cuda.mem_get_info(device)[0] + cached
