"""Noticing shards that a later save wrote over an earlier one's, which only the files' times show."""

from itertools import pairwise

from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.formats.contents import Contents
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.thresholds import LATE_BYTES_PER_SECOND, LATE_PAUSES, LATE_SECONDS


def note_late_shards(step: Step, contents: Contents, notes: Notes) -> None:
    """Warn of shards that were written long after the index and the other shards.

    A copy also leaves files in any order and far apart. But then the pause before a file is explained by its size, or
    is like the pause before other files, or is filled by the step's other files.
    """
    own = {file: file.modified or 0 for file in [*contents.shard_files, *contents.index_files]}
    if len(contents.shard_files) < 2 or max(own.values()) - min(own.values()) < LATE_SECONDS:
        return
    times = {file: file.modified or 0 for file in step.files()} | own
    files = sorted(times, key=lambda file: times[file])
    pauses = {file: times[file] - times[before] for before, file in pairwise(files)}
    # The index is written last, so only a pause after it can be one between two saves.
    start = max([min(own[file] for file in contents.shard_files), *(own[file] for file in contents.index_files)])
    if not (candidates := [file for file in files[2:] if start < times[file] <= max(own.values())]):
        return
    first = max(candidates, key=lambda file: pauses[file])
    late = [file for file in contents.shard_files if own[file] >= times[first]]
    size = max(file.size for file in late)
    pace = max((pause for file, pause in pauses.items() if file != first and _is_like(file, own, size)), default=0)
    if pauses[first] > max(LATE_SECONDS + size / LATE_BYTES_PER_SECOND, LATE_PAUSES * pace):
        notes.add(
            "warning",
            "late-shards",
            f"{some(file.name for file in late)} in {late[0].parent} {'were' if late[1:] else 'was'} written "
            f"{pauses[first] / 60:,.0f} minutes after the checkpoint's other files. If a later save into this folder "
            "was interrupted, the weights are a mix of two steps: use another step. A copy that was paused leaves "
            "such times too, and is harmless",
        )


def _is_like(file: Place, own: dict[Place, float], size: int) -> bool:
    """Small files beside the shards say nothing of a copy's pace, and are often edited later."""
    return file in own or 2 * file.size >= size
