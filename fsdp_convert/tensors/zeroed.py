"""Blocks of a file that a crash left zeroed, in formats that have no checksum to show it.

Pruning and padding also leave zeros, but in whole rows, or up to the end of one. A file system's zeros begin and end
with its blocks, wherever in a row those lie.
"""

import numpy as np

from fsdp_convert.storage.store import BAND_BYTES, Place
from fsdp_convert.thresholds import ZEROED_BLOCK

_NEARBY = 16  # zeros in a row, for which it is worth reading the file again


def find_zeroed_block(file: Place, start: int, data: memoryview, itemsize: int, rows: range) -> int | None:
    """The offset of a zeroed block with an edge in `data`, which was read at `start`. `rows` are the rows' offsets."""
    values, step = np.frombuffer(data, f"u{itemsize}"), ZEROED_BLOCK // itemsize
    first = -start % ZEROED_BLOCK // itemsize or step
    is_edge = (values[first - 1 : -1 : step] == 0) != (values[first::step] == 0)
    for at in (first + step * np.flatnonzero(is_edge)).tolist():
        edge, is_start = start + at * itemsize, not values[at]
        nearby = values[at : at + _NEARBY] if is_start else values[max(0, at - _NEARBY) : at]
        if nearby.any():
            continue
        length = _count_zeros(file, edge, is_start) // itemsize * itemsize
        end = edge + length if is_start else edge - length
        is_whole = length % ZEROED_BLOCK == 0 or (end == file.size and length >= _NEARBY * itemsize)
        is_pruned = (edge in rows and end in rows) if length > rows.step else (edge in rows or end in rows)
        if is_whole and not is_pruned:
            return min(edge, end)
    return None


def _count_zeros(file: Place, edge: int, is_start: bool) -> int:
    """How many zero bytes lie after `edge`, or before it."""
    count, room = 0, file.size - edge if is_start else edge
    while size := min(room - count, max(2 * ZEROED_BLOCK, min(count, BAND_BYTES))):
        data = file.read(edge + count, size) if is_start else file.read(edge - count - size, size)[::-1]
        rest = len(data.lstrip(b"\0"))
        count += size - rest
        if rest:
            break
    return count
