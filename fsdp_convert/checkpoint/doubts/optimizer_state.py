"""What the optimizer's counters and settings show about the weights beside them. Its moments are never read."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fsdp_convert.checkpoint.formats.contents import Contents
from fsdp_convert.checkpoint.formats.damage import parsing
from fsdp_convert.checkpoint.formats.torch_files import read_unsharded
from fsdp_convert.checkpoint.layouts import FileSet
from fsdp_convert.checkpoint.training_state import optimizer_roots
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import BAND_BYTES, Place
from fsdp_convert.tensors.stored import Stored

_MAX_INDEX_BYTES = 16 << 20  # with a thousand ranks, the optimizer's index takes longer to read than the model's
_MAX_RANK_FILES = 16
_MAX_COUNTERS = 4096
_COUNTERS_PER_FILE = 16
_FEWEST_AGREEING = 3  # fewer counters than this can be those of one unused layer
_TRAIN_MODE = "train_mode"

Counter = tuple[Contents, str]  # the key of one parameter's `step`


def sample_optimizer(optimizer: FileSet) -> list[Contents]:
    """As much of an optimizer as is quick to read: its one index, or some of its ranks' files, each on its own.

    In a bucket, where each counter would cost requests, that is only what can show a schedule-free optimizer.
    """
    indexes = [file for file in optimizer.files if file.name.endswith(".metadata")]
    is_local = all(file.local for file in optimizer.files[:1])
    if not indexes:
        return [read_unsharded(file) for file in _spread(optimizer.files, _MAX_RANK_FILES if is_local else 1)]
    is_quick = is_local and sum(index.size for index in indexes) <= _MAX_INDEX_BYTES
    return [optimizer.read()] if is_quick or _mentions(indexes[0], _TRAIN_MODE.encode()) else []


def _spread(items: list[Any], count: int) -> list[Any]:
    """At most `count` items, evenly spaced from the first to the last."""
    positions = {number * (len(items) - 1) // max(1, count - 1) for number in range(count)}
    return [items[position] for position in sorted(positions)] if items else []


def _mentions(file: Place, word: bytes) -> bool:
    starts = range(0, file.size, BAND_BYTES)
    return any(word in file.read(start, min(BAND_BYTES + len(word), file.size - start)) for start in starts)


def _counters(parts: list[Contents]) -> dict[Place, list[Counter]]:
    """The parameters' step counters, under the file that holds each. DCP deals them out among the ranks."""
    by_file: dict[Place, list[Counter]] = {}
    for part in parts:
        if len(roots := optimizer_roots(part)) != 1:
            return {}  # several optimizers need not keep in step
        prefix = f"{roots.pop()}state."
        keys = [key for key in [*part.tensors, *part.values] if key.startswith(prefix) and key.endswith(".step")]
        for key in keys[:_MAX_COUNTERS]:
            if key in part.values:
                by_file.setdefault(part.place, []).append((part, key))
            elif isinstance(tensor := part.tensors[key], Stored) and tensor.numel == 1:
                by_file.setdefault(tensor.file(0), []).append((part, key))
    return by_file


def _read_counts(counters: dict[Place, list[Counter]], per_file: int) -> dict[Place, list[int]]:
    def read(file: Place) -> list[int]:
        with parsing(file):
            chosen = _spread(counters[file], per_file)
            return [int(part.values[key]() if key in part.values else part.tensors[key].read()) for part, key in chosen]

    with ThreadPoolExecutor(1 if next(iter(counters)).local else 16) as pool:
        return dict(zip(counters, pool.map(read, counters)))


def _files_by_save(counts: dict[Place, list[int]]) -> dict[int, list[Place]]:
    """The files under their highest counts, unless unused parameters can explain why those differ.

    Such parameters lag behind the rest, but share their files with some that do not.
    """
    highest = {file: max(own) for file, own in counts.items() if own.count(max(own)) >= _FEWEST_AGREEING}
    by_count: dict[int, list[Place]] = {}
    for file, count in highest.items():
        by_count.setdefault(count, []).append(file)
    return {} if any(len(by_count.keys() & set(own)) > 1 for own in counts.values()) else by_count


def note_step_counts(parts: list[Contents], updates: int | None, notes: Notes) -> None:
    """Warn if the optimizer's step counters disagree between files, or exceed the `updates` that training had made."""
    if not (counters := _counters(parts)):
        return
    counts = _read_counts(counters, 1)
    if {count for own in counts.values() for count in own} != {updates or next(iter(counts.values()))[0]}:
        counts = _read_counts(counters, _COUNTERS_PER_FILE)
    latest = max(counts, key=lambda file: max(counts[file]))
    highest = max(counts[latest])
    if len(by_save := _files_by_save(counts)) > 1:
        listed = some(f"step {count} in {some((file.name for file in own), 2)}" for count, own in by_save.items())
        notes.add(
            "warning",
            "mixed-optimizer-steps",
            f"the optimizer's files in {latest.parent} come from different saves ({listed}), so the weights may "
            "be a mix of two steps too. Copy the checkpoint again, or use another step",
        )
    elif updates is not None and highest > updates + 1:  # torch makes an empty update to set up the optimizer's state
        notes.add(
            "warning",
            "optimizer-ahead",
            f"the checkpoint is of step {updates}, but the optimizer in {latest} has made {highest} updates, so "
            "some files come from a later save. Copy the checkpoint again, or use another step",
        )
    elif updates is not None and highest < updates:
        notes.add(
            "note",
            "optimizer-behind",
            f"the optimizer has made {highest} updates by step {updates}: it skipped some, or restarted",
        )
