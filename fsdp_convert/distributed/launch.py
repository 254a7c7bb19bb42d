"""Telling whether this process is one of torchrun's ranks, and starting a job. Neither imports torch."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import psutil

from fsdp_convert.distributed.group import Group, Result

_RANK_IDENTITY = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "RANK")
_RANK_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


def run_on_rank_zero(
    path: str | os.PathLike[str], distributed: bool, work: Callable[[Group], Result]
) -> tuple[Result, Group]:
    """Run `work` on the first rank while the others serve it. All return its result, or raise its error.

    `path` is this rank's checkpoint or run folder, whose files it offers to the other ranks.
    """
    if not distributed:
        return work(group := Group()), group
    from fsdp_convert.distributed.ranks import Ranks

    ranks = Ranks(os.fspath(path))
    return ranks.run_on_rank_zero(work), ranks


def under_torchrun() -> bool:
    """True if torchrun started this process as a rank, directly or through a wrapper such as a shell script."""
    return _has_torchrun_variables() and not started_by_training()


def started_by_training() -> bool:
    """True if a rank's training script started this process, which then only inherited torchrun's variables."""
    return _has_torchrun_variables() and _descends_from_training(os.getpid())


def without_rank_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The environment for a child that must not take itself for one of this job's ranks."""
    return {name: value for name, value in variables.items() if not _RANK_VARIABLE.fullmatch(name)}


def _has_torchrun_variables() -> bool:
    """RANK alone is no sign: cluster schedulers set it for processes that know nothing of each other."""
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


@cache  # the answer must not change when the training script ends
def _descends_from_training(pid: int) -> bool:
    """The session's leader counts as well as the parents, because a command in the background loses its parent."""
    related = {os.getsid(pid), *(parent.pid for parent in psutil.Process(pid).parents())}
    return any(map(_runs_torch_as_this_rank, related - {pid}))


def _runs_torch_as_this_rank(pid: int) -> bool:
    """A wrapper has the rank's variables but has not loaded torch. With torchrun itself, it is the reverse."""
    try:
        variables = psutil.Process(pid).environ()
        is_this_rank = all(variables.get(name) == os.environ.get(name) for name in _RANK_IDENTITY)
        return is_this_rank and b"/libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
    except (psutil.Error, OSError):
        return False
