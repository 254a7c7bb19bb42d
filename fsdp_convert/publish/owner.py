"""Whether the run that owns a stage is still alive. Buckets have no locks, and many mounts' locks are local to a node.

An owner keeps a marker in the stage, named after its machine and process, and beside it a heartbeat file whose name
keeps changing. Only names are compared, so no two clocks need to agree, and no file is ever rewritten.
"""

import logging
import os
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from fsdp_convert.errors import OutputError
from fsdp_convert.formats.contents import digest_of
from fsdp_convert.storage.store import Place

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 75.0  # NFS may serve a listing from its cache for a minute
OWNERS_FILE = re.compile(r"(?P<marker>owner-(?P<machine>\w+)-(?P<pid>\d+)-\w+)(\.\d+)?")

_log = logging.getLogger(__name__)


def in_use(label: str) -> OutputError:
    return OutputError(f"Another run is writing {label}. Wait for it, or choose another -o.")


def _machine() -> str:
    """Equal for two processes only if each can see the other. Containers can share a host's name and not its pids."""
    parts = [socket.gethostname(), str(os.getuid())]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return digest_of(parts)[:16]


def new_marker() -> str:
    """The owner's heartbeat thread must have this name too."""
    return f"owner-{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"


def owners_files(work: Place) -> set[str]:
    """The markers and heartbeat files that a stage holds now."""
    return set(filter(OWNERS_FILE.fullmatch, work.snapshot().files()))


def wait_until_abandoned(work: Place, label: str) -> set[str]:
    """Return the files of the stage's earlier owners once those are shown to be gone, or else refuse."""
    first = now = owners_files(work)
    verdicts = [_is_alive(match) for match in map(OWNERS_FILE.fullmatch, first) if match]
    if any(verdicts):
        raise in_use(label)
    if None in verdicts:
        _log.warning(
            "Another run began to write %s. Waiting up to %d seconds to see if it lives.", label, SILENCE_SECONDS
        )
        deadline = time.monotonic() + SILENCE_SECONDS
        while now and now <= first and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 5)
            now = owners_files(work)
    if not now <= first:
        raise in_use(label)
    return first


def _is_alive(owner: re.Match[str]) -> bool | None:
    """None where only its heartbeat can tell. A process that runs may have outlived its conversion."""
    if owner["machine"] != _machine():
        return None
    if int(owner["pid"]) == os.getpid():
        return any(thread.name == owner["marker"] for thread in threading.enumerate())
    try:
        status = psutil.Process(int(owner["pid"])).status()
    except psutil.NoSuchProcess:
        return False
    return {psutil.STATUS_ZOMBIE: False, psutil.STATUS_STOPPED: True}.get(status)
