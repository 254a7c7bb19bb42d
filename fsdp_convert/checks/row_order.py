"""Rows or experts that are out of order: unlike the base's in their own place, and like the base's of another."""

import copy
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from fsdp_convert import thresholds
from fsdp_convert.checks.sample import BaseSample, Window, transposed
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.sampling import grouped, standardized, tensor_kind
from fsdp_convert.tensors.stored import Stored

_MOST_TENSORS, _MOST_WINDOWS, _MOST_NEIGHBOURS = 12, 8, 4  # a model that was trained from scratch is unlike throughout
_SHORTEST_ROW = 8


class _Match(NamedTuple):
    correlation: float
    tensor: Stored
    box: Box


def find_misordered(sample: BaseSample) -> list[Window]:
    """The windows whose base values the checkpoint holds elsewhere, in the tensors for which most unlike ones are so.

    The search runs through the checkpoint, which has to be read anyway, and not through the base, which may be remote.
    A whole tensor is not sought in other layers, since a sound model may have dropped or repeated some.
    """
    unlike = grouped((w for w in sample.windows if w.is_unlike and sample.is_in_body(w.name)), lambda w: w.tensor)
    by_kind = grouped(sorted(unlike, key=lambda tensor: -len(unlike[tensor])), lambda tensor: tensor_kind(tensor.name))
    chosen, found = [tensor for same in by_kind.values() for tensor in same[:2]], list[Window]()
    for tensor in sorted(chosen, key=lambda tensor: tensor.numel)[:_MOST_TENSORS]:
        windows = unlike[tensor][:: -(-len(unlike[tensor]) // _MOST_WINDOWS)]
        moved = [window for window in windows if _is_in_another_window(window, unlike[tensor])]
        if 2 * len(moved) < len(windows):
            matches = _best_rows(windows, _neighbours(tensor, sample))
            moved = [window for window, match in matches.items() if _is_moved(window, match, sample)]
        if 2 * len(moved) >= len(windows):
            found += moved
    return found if len(found) > 1 else []  # rows that change places leave at least two


def _is_match(correlation: float, count: int) -> bool:
    by_chance = math.tanh(thresholds.MATCH_SIGMAS / math.sqrt(max(1, count - 3)))
    return correlation > max(thresholds.ALIKE, by_chance)


def _is_in_another_window(window: Window, unlike: list[Window]) -> bool:
    """Equal chunks have their windows in equal positions, so this finds chunks that changed places without a read."""
    others = torch.stack([other.trained.flatten() for other in unlike if other.box.sizes == window.box.sizes])
    return _is_match(float((standardized(others) @ standardized(window.base.flatten())).max()), window.box.numel)


def _neighbours(tensor: Stored, sample: BaseSample) -> list[Stored]:
    """The tensor itself, and those with which it may have exchanged a chunk, or its name within a layer."""
    alike = {window.tensor for window in sample.windows if not window.is_unlike}
    if tensor in alike:
        others = [window.tensor for window in sample.windows if window.is_unlike and window.tensor in alike]
    else:
        layer = re.split(r"(?<=\d\.)", tensor.name)[0]
        others = [other for other in sample.pairs if other not in alike and other.name.startswith(layer)]
    return [other for other in dict.fromkeys([tensor, *others]) if other.shape == tensor.shape][:_MOST_NEIGHBOURS]


def _strips(box: Box, tensor: Stored) -> Iterator[tuple[Box, bool]]:
    """The rows that differ from a box's middle one in one index, and whether they are to be read as columns."""
    middle = np.unravel_index(math.prod(box.sizes[:-1]) // 2, box.sizes[:-1])
    row = Box((*map(int, np.add(box.starts[:-1], middle)), box.starts[-1]), (1,) * len(middle) + box.sizes[-1:])
    for dim, size in enumerate(tensor.shape[:-1]):
        yield row.along(dim, 0, size), False
        if tensor.shape == (size, size):
            yield transposed(row.along(dim, 0, size)), True


def _best_rows(windows: list[Window], tensors: list[Stored]) -> dict[Window, _Match]:
    """For each window, the stored row that is most like the middle row of its base values."""
    searches: dict[tuple[Stored, Box, bool], list[Window]] = {}
    for window in windows:
        for tensor in tensors if len(window.box.sizes) > 1 and window.box.sizes[-1] >= _SHORTEST_ROW else ():
            for strip, is_turned in _strips(window.box, tensor):
                searches.setdefault((tensor, strip, is_turned), []).append(window)
    best: dict[Window, _Match] = {}
    for (tensor, strip, is_turned), seekers in searches.items():
        values = copy.copy(tensor).read(strip, torch.float32)
        rows = standardized(values.T if is_turned else values.flatten(0, -2))
        for window in seekers:
            base = window.base.flatten(0, -2)
            correlation, row = (rows @ standardized(base[len(base) // 2])).max(dim=0)
            dim = 1 if is_turned else max(range(len(strip.sizes) - 1), key=lambda dim: strip.sizes[dim])
            if window not in best or correlation > best[window].correlation:
                best[window] = _Match(float(correlation), tensor, strip.along(dim, int(row), 1))
    return best


def _is_moved(window: Window, match: _Match, sample: BaseSample) -> bool:
    """A match does not count where it belongs too, as when a base's experts all start as copies of one."""
    if not _is_match(match.correlation, match.box.numel):
        return False
    return all(there.is_unlike for there in sample.read(match.tensor, [(window.file, match.box)]))
