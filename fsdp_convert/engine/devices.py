"""Which device runs a model: the rank's GPU if it can and has room, and else the CPU."""

from contextlib import suppress

import torch

from fsdp_convert.errors import ModelError, UsageError
from fsdp_convert.messages import cause, size_text
from fsdp_convert.ranks.group import Group

CPU = torch.device("cpu")
_USABLE = 0.9  # of the free memory; the rest is for activations and the libraries' work space


def check_device(choice: str, group: Group) -> None:
    """Refuse a choice that cannot be met, without touching a GPU."""
    if choice != "cuda":
        return
    if not torch.cuda.is_available():
        raise UsageError("--device cuda needs a GPU and a CUDA build of torch, and this has none. Use --device cpu.")
    if group.local_size > torch.cuda.device_count():
        raise UsageError(f"{group.local_size} ranks share {torch.cuda.device_count()} GPUs. Start one rank a GPU.")


def choose_device(choice: str, group: Group, needed: int | None = None) -> torch.device:
    """`needed` is the memory that the model will take. Without it, `auto` leaves a GPU that is half full alone."""
    check_device(choice, group)
    if choice == "cpu" or not torch.cuda.is_available() or group.local_size > torch.cuda.device_count():
        return CPU
    own = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = torch.device("cuda", group.local_rank if group.local_size > 1 else own)
    if choice == "auto":
        return CPU if _obstacle(device, needed) else device
    if obstacle := _obstacle(device, needed or 0):
        raise ModelError(f"{device} cannot hold the model: {obstacle}. Use --device cpu, or free the GPU.")
    return device


def common_device(group: Group, choice: str, needed: int) -> torch.device:
    """Within a task: each rank's GPU if all ranks can use theirs. Ranks that differed would wait for each other."""
    with group.in_step():
        device = choose_device(choice, group, needed)
    return CPU if CPU in group.gather(device) else device


def _obstacle(device: torch.device, needed: int | None) -> str | None:
    try:
        free, total = _memory(device)
        if (total // 2 if needed is None else needed) > _USABLE * free:
            return f"it needs {size_text(needed or 0)}, and {size_text(free)} is free"
        torch.ones(1, device=device).sum().item()  # fails in exclusive mode, and where torch has no kernels for it
    except RuntimeError as error:
        return cause(error)
    return None


def _memory(device: torch.device) -> tuple[int, int]:
    """Free bytes, with those that this process could reuse, and all bytes."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    # Asking CUDA takes a context, and with it memory that a training run on this GPU may need. NVML is optional.
    with suppress(Exception):
        total = torch.cuda.get_device_properties(device).total_memory
        return total - torch.cuda.device_memory_used(device) + cached, total
    free, total = torch.cuda.mem_get_info(device)
    return free + cached, total
