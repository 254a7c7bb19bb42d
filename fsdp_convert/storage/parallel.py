"""The one parallel map, for work that waits on storage."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_THREADS = 16


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], *, waits: bool = True) -> list[Result]:
    """Each item's result, in order. A failure or an interrupt cancels the calls that have not begun.

    Pass `waits=False` for small reads of local files. Their time goes to Python, where threads only queue.
    """
    if not waits:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))
