"""A place's files in the forms that other libraries take: a folder on this machine, or a file object."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsdp_convert.storage.store import Place


@contextmanager
def local_folder(folder: Place, names: Iterable[str]) -> Iterator[Path]:
    """The folder itself if it is local, and else a temporary one with copies of those of `names` that it has."""
    if folder.local is not None and folder.local.is_dir():  # files that are held open outlive their folder
        yield folder.local
        return
    with tempfile.TemporaryDirectory(prefix="fsdp-convert-") as temporary:
        for name in names:
            if (folder / name).is_file():
                Path(temporary, name).parent.mkdir(parents=True, exist_ok=True)
                Path(temporary, name).write_bytes((folder / name).read())
        yield Path(temporary)


class _Ranges(io.RawIOBase):
    def __init__(self, place: Place) -> None:
        self._place, self._position = place, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._place.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._place.size - self._position)]
        if view:
            self._place.store.read_into(self._place.path, self._position, [view])
        self._position += len(view)
        return len(view)


def open_file(place: Place) -> io.BufferedReader:
    return io.BufferedReader(_Ranges(place), place.store.band_bytes)
