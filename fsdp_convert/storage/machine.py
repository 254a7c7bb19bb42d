"""What the kernel tells of this machine's mounts and free memory."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_OCTAL = re.compile(rb"\\([0-7]{3})")  # as the kernel writes a space in its table of mounts


def _mounts() -> dict[Path, str]:
    """The type of the file system at each mount point. Some versions of psutil would hang on any stale mount."""
    with suppress(OSError):
        rows = map(bytes.split, Path("/proc/self/mounts").read_bytes().splitlines())
        return {Path(os.fsdecode(_OCTAL.sub(_unescape, row[1]))): row[2].decode() for row in rows}
    return {}


def _unescape(octal: re.Match[bytes]) -> bytes:
    return bytes([int(octal[1], 8)])


def is_mount(folder: Path) -> bool:
    """A bind mount within one file system shows only in the kernel's table."""
    return folder in _mounts() or folder.is_mount()


def is_on_fuse(path: Path) -> bool:
    mounts = _mounts()
    return next((mounts[parent] for parent in path.parents if parent in mounts), "").partition(".")[0] == "fuse"


class _Hierarchy(NamedTuple):
    """Where one version of cgroups keeps its numbers."""

    mount: str
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # rows of memory.stat


_V1 = _Hierarchy(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Hierarchy("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))


def available_memory(root: Path = Path("/")) -> int:
    """The node's available bytes, or fewer under a cgroup limit, as SLURM, Docker and Kubernetes set."""
    rooms = (_room(folder, hierarchy) for folder, hierarchy in _cgroups(root))
    return min([int(psutil.virtual_memory().available), *(room for room in rooms if room is not None)])


def _cgroups(root: Path) -> Iterator[tuple[Path, _Hierarchy]]:
    """This process's cgroup and all above it. SLURM limits a parent, and a container sees its own as the top one."""
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            hierarchy, own = _V1 if controllers else _V2, PurePosixPath(name.lstrip("/"))
            for cgroup in (own, *own.parents):
                yield root / hierarchy.mount / cgroup, hierarchy


def _room(folder: Path, hierarchy: _Hierarchy) -> int | None:
    """The bytes left under a cgroup's limit, if it has one. Page cache counts as free, as the kernel drops it."""
    try:
        limit, usage = (int((folder / name).read_text()) for name in (hierarchy.limit, hierarchy.usage))
        rows = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # version 2 spells no limit as "max"
        return None
    return max(0, limit - usage + sum(int(rows.get(name, 0)) for name in hierarchy.page_cache))
