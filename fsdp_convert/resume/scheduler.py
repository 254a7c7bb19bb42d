"""A learning-rate scheduler's saved state, from its own file or from among a trainer's other state."""

import re
from collections.abc import Iterator
from typing import Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import nested
from fsdp_convert.formats.archive import Archive, plain
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import parsing
from fsdp_convert.formats.torch_files import read_torch_files

_SHARED_FILE = re.compile(r"extra_state_.*_rank_0\.pt|meta\.pt")  # verl's, and Lightning's


def read_scheduler(checkpoint: Checkpoint) -> dict[str, Any] | None:
    layout, index = checkpoint.layout, checkpoint.layout.label
    own = [f"scheduler_{index}.bin"] if index.isdigit() and index != "0" else ["scheduler.pt", "scheduler.bin"]
    for place in (folder / name for folder in (layout.folder, *layout.parents) for name in own):
        if place.is_file():
            with parsing(place):
                return dict(plain(Archive(place).root))
    return next(filter(None, map(_find_scheduler, _shared_state(checkpoint))), None)


def _shared_state(checkpoint: Checkpoint) -> Iterator[Contents]:
    yield checkpoint.contents
    folder = checkpoint.layout.folder
    yield from (read_torch_files([folder / name]) for name in folder.files() if _SHARED_FILE.fullmatch(name))


def _find_scheduler(contents: Contents) -> dict[str, Any] | None:
    """Every scheduler has a `last_epoch`. The outermost is taken, since one can hold others."""
    keys = [key for key in contents.values if re.fullmatch(r".*sched.*\.last_epoch", key)]
    if not keys:
        return None
    prefix = min(keys, key=len).removesuffix("last_epoch")
    fields = {key.removeprefix(prefix): read() for key, read in contents.values.items() if key.startswith(prefix)}
    state = nested(fields)
    # Flattening loses a list of empty dicts, which is how LambdaLR saves a `partial`, and it cannot load without one.
    return {"lr_lambdas": [None] * len(state.get("base_lrs", ()))} | state
