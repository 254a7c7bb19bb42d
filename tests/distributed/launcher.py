"""What torchrun does for its ranks, with forked processes that need no imports."""

import dataclasses
import faulthandler
import multiprocessing.connection
import pickle
import runpy
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tests.training.command import Result
from tests.training.forking import fork, redirect_output

TIMEOUT = 90


@dataclasses.dataclass(frozen=True)
class Job:
    ranks: list[Result]
    values: list[Any]

    @property
    def whole(self) -> Result:
        """What a user sees of all ranks together."""
        status = next((rank.status for rank in self.ranks if rank.status > 0), min(r.status for r in self.ranks))
        return Result(status, "".join(rank.stdout for rank in self.ranks), "".join(rank.stderr for rank in self.ranks))

    def succeeded(self) -> "Job":
        self.whole.succeeded()
        return self

    def failed_once(self, *phrases: str, status: int = 1) -> "Job":
        self.whole.refused(*phrases, status=status)
        assert sum(line.lower().startswith("error: ") for line in self.whole.stderr.splitlines()) == 1, self.whole
        assert all(rank.status for rank in self.ranks)
        return self


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(
    folders: Sequence[Path], function: Callable, *args: Any, terminates: bool = True, keeps_store: bool = True
) -> Job:
    """Call `function(*args)` on a rank in each folder, with no process group yet.

    Like torchrun, this holds the rendezvous store and sends SIGTERM to all when one fails. Ranks on other nodes get
    no such signal, which `terminates=False` imitates, and `keeps_store=False` has the store die with the first rank.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if keeps_store else None
    common = {
        "TORCHELASTIC_RUN_ID": "test",
        "TORCHELASTIC_USE_AGENT_STORE": str(keeps_store),
        "WORLD_SIZE": str(len(folders)),
        "LOCAL_WORLD_SIZE": str(len(folders)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port if store else free_port()),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with tempfile.TemporaryDirectory(prefix="launch-") as scratch:
        logs, ranks = [Path(scratch, str(rank)) for rank in range(len(folders))], []
        try:
            for rank, (folder, log) in enumerate(zip(folders, logs)):
                log.mkdir()
                for name in ("stdout", "stderr"):  # A rank may be ended before it has opened them.
                    (log / name).touch()
                variables = common | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(fork(_be_rank, log, function, args, env=variables, cwd=folder))
            has_ended = _wait(ranks, terminates)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        texts = [[(log / name).read_text() for name in ("stdout", "stderr")] for log in logs]
        assert has_ended, f"no end in {TIMEOUT} s\n{texts}"
        values = [pickle.loads((log / "value").read_bytes()) if (log / "value").exists() else None for log in logs]
        return Job([Result(process.exitcode, *text) for process, text in zip(ranks, texts)], values)


def command(folders: Sequence[Path], *words: object, before: Callable[[], None] | None = None, **how: bool) -> Job:
    """`torchrun -m fsdp_convert WORDS`. Each rank first calls `before`, which must be picklable."""
    return launch(folders, _run_command, [str(word) for word in words], before, **how)


def files_of(folder: Path) -> dict[str, bytes]:
    """All of an output but its record, which tells how it was made."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "conversion.json"]
    assert paths, f"{folder} is empty"
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _wait(ranks: list, terminates: bool) -> bool:
    deadline = time.monotonic() + TIMEOUT
    while running := [process for process in ranks if process.exitcode is None]:
        if terminates and any(process.exitcode for process in ranks):
            terminates = False
            for process in running:
                process.terminate()
        if not multiprocessing.connection.wait([process.sentinel for process in running], deadline - time.monotonic()):
            return False
    return True


def _be_rank(log: Path, function: Callable, args: tuple) -> None:
    redirect_output(log / "stdout", log / "stderr")
    faulthandler.enable(2)
    (log / "value").write_bytes(pickle.dumps(function(*args)))
    dist.barrier()  # A rank that left early would break the connections that others still use.


def _run_command(words: list[str], before: Callable[[], None] | None) -> None:
    if before:
        before()
    sys.argv = ["fsdp-convert", *words]
    runpy.run_module("fsdp_convert", run_name="__main__", alter_sys=True)
