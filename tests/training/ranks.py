"""Run a function on several gloo ranks."""

import multiprocessing.connection
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from examples.cpu_shim import allow_fsdp_on_cpu
from tests.training.forking import fork, redirect_output


class RankFailed(Exception):
    """A rank raised, died or ran out of time. The message holds its output."""


def run_on_ranks(
    world_size: int,
    function: Callable,
    *args,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float = 180,
) -> list[Any]:
    """Call `function(*args)` on each rank of a new process group, and return the results in rank order.

    The function must be defined at the top of a module. Trainer and Accelerator can use FSDP in it.
    """
    with tempfile.TemporaryDirectory(prefix="ranks-") as scratch:
        folder = Path(scratch)
        ranks: list[BaseProcess] = []
        try:
            for rank in range(world_size):
                variables = {**_launcher_variables(rank, world_size), **(env or {})}
                ranks.append(fork(_be_rank, rank, world_size, folder, function, args, env=variables, cwd=cwd))
            _wait(ranks, folder, timeout)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _launcher_variables(rank: int, world_size: int) -> dict[str, str]:
    """What torchrun would set. The ranks meet through a file, so the address only has to be present."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def _be_rank(rank: int, world_size: int, folder: Path, function: Callable, args: tuple) -> None:
    redirect_output(folder / f"{rank}.log", folder / f"{rank}.log")
    allow_fsdp_on_cpu()
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store")), rank=rank, world_size=world_size)
    (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
    if dist.is_initialized():
        dist.barrier()  # A rank that left early would break the connections that others still use.


def _wait(ranks: list[BaseProcess], folder: Path, timeout: float) -> None:
    """Return when all have succeeded. Raise at the first failure, since the rest would hang in a collective."""

    def output(rank: int) -> str:
        log = folder / f"{rank}.log"
        return f"--- rank {rank}\n{log.read_text(errors='replace') if log.exists() else ''}"

    deadline = time.monotonic() + timeout
    running = dict(enumerate(ranks))
    while running:
        if not multiprocessing.connection.wait([p.sentinel for p in running.values()], deadline - time.monotonic()):
            raise RankFailed("\n".join([f"no answer in {timeout} s", *map(output, running)]))
        if any(process.exitcode for process in running.values()):
            # The first to exit is not always the cause, so every rank's output is shown.
            statuses = [process.exitcode for process in ranks]
            raise RankFailed("\n".join([f"exit statuses {statuses}", *map(output, range(len(ranks)))]))
        running = {rank: process for rank, process in running.items() if process.exitcode != 0}
