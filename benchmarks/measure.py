"""Time one command in a fresh process, through a final sync, with the page cache in a known state."""

import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# An installed package has its bytecode, so this checkout may cache its own.
ENVIRONMENT = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}


@dataclass(frozen=True)
class Contender:
    key: str
    label: str
    command: list[str | Path]
    reads: list[Path] = field(default_factory=list)  # the folders to warm or evict
    slow: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    then: list[list[str | Path]] = field(default_factory=list)  # further commands, whose times are added


class ContenderFailed(Exception):
    """The command exited with an error. The message is the end of its output."""


def measure(contender: Contender, cache: str, output: Path) -> tuple[float, int]:
    """Seconds, and the peak resident bytes of the largest process in the command's tree.

    A child starts with its parent's peak, so this process must never import torch or hold tensors.
    """
    shutil.rmtree(output, ignore_errors=True)
    os.sync()  # dirty pages can be neither evicted nor fairly charged to this command
    _set_cache(contender.reads, cache)
    environment = ENVIRONMENT | contender.environment
    seconds, peaks = zip(*(_run(command, environment, output) for command in [contender.command, *contender.then]))
    return sum(seconds), max(peaks)


def _run(command: list[str | Path], environment: dict[str, str], output: Path) -> tuple[float, int]:
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment) as child:
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        os.sync()
        seconds = time.perf_counter() - start
        shutil.rmtree(output, ignore_errors=True)
        if child.returncode:
            log.seek(0)
            raise ContenderFailed(f"exit status {child.returncode}\n{log.read().decode(errors='replace')[-1500:]}")
    return seconds, usage.ru_maxrss * 1024


def _set_cache(folders: list[Path], cache: str) -> None:
    buffer = bytearray(1 << 20)
    by_inode = {path.stat().st_ino: path for folder in folders for path in folder.rglob("*") if path.is_file()}
    for path in by_inode.values():
        with path.open("rb", buffering=0) as file:
            if cache == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.readinto(buffer):
                    pass
