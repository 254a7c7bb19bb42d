"""A stage in object storage: each file is filled on a local disk, uploaded under a hidden prefix, and later copied."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from fsdp_convert.errors import ConversionError, OutputError
from fsdp_convert.messages import cause
from fsdp_convert.publish.folder import writing_to
from fsdp_convert.publish.protection import WORK_SUFFIX, check_space
from fsdp_convert.publish.staging import Stage
from fsdp_convert.storage.remote import RemoteStore, without_password
from fsdp_convert.storage.store import Place, parallel_map

_PART_BYTES = 8 << 20  # s3fs holds ten parts of an upload in memory
_MOST_PARTS = 10_000
_OTHER_DISK = "point TMPDIR at another disk"


class _Stoppable(fsspec.Callback):  # type: ignore[misc]
    """fsspec calls this after each part of an upload, and gives the upload up if it raises."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__()
        self._check = check

    def call(self, *args: Any, **kwargs: Any) -> None:
        self._check()


class BucketStage(Stage):
    """For a URL, and for a mounted bucket whose files can only be written from start to end."""

    local_files: int = 2  # one is filled while the other is uploaded
    moves_by_copying = True

    def __init__(self, label: str, destination: Place, key: str) -> None:
        super().__init__(label, destination, destination / WORK_SUFFIX, key)

    @property
    def _files(self) -> Any:
        store = self.destination.store
        return store.files if isinstance(store, RemoteStore) else fsspec.filesystem("file")

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except ConversionError:
            raise
        except Exception as error:  # each of fsspec's file systems has errors of its own
            raise OutputError(
                f"{self.label} cannot be written ({without_password(cause(error))}). Check the address, the network, "
                "and the rights to list, write and delete there. Then run the same command again."
            ) from error

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        with (
            writing_to(tempfile.gettempdir(), _OTHER_DISK),
            tempfile.TemporaryDirectory(prefix="fsdp-convert-") as folder,
        ):
            yield Path(folder)

    def deliver(self, file: Path, name: str, check: Callable[[], None]) -> None:
        check()
        store, target = self.destination.store, self.folder / name
        is_s3 = isinstance(store, RemoteStore) and store.is_s3
        settings = {"chunksize": max(_PART_BYTES, file.stat().st_size // _MOST_PARTS + 1)} if is_s3 else {}
        with self.reporting():
            self._make_parent(target)
            self._files.put_file(str(file), target.path, callback=_Stoppable(check), **settings)
        file.unlink()

    def require_room(self, sizes: dict[str, int]) -> None:
        check_space(Path(tempfile.gettempdir()), sum(sorted(sizes.values())[-self.local_files :]), _OTHER_DISK)

    def open(self) -> None:
        """Publishing needs the right to delete, so a lack of it must show before any work is done."""
        super().open()
        with self.reporting():
            self._remove(self._run)
            self._put(self._run, b"")

    def _make_parent(self, file: Place) -> None:
        if not self._files.async_impl:  # object stores have no folders, and s3fs would create the bucket
            self._files.makedirs(file.parent.path, exist_ok=True)

    def _put(self, file: Place, data: bytes) -> None:
        self._make_parent(file)
        self._files.pipe_file(file.path, data)

    def _remove(self, file: Place) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(file.path)

    def _move(self, moves: list[tuple[Place, Place]]) -> None:
        self._files.invalidate_cache()  # other ranks have written files since
        parallel_map(lambda move: self._move_one(*move), moves)

    def _move_one(self, source: Place, target: Place) -> None:
        self._make_parent(target)
        try:
            self._files.cp_file(source.path, target.path)
        except NotImplementedError:  # as in SFTP, which can rename instead
            self._files.mv(source.path, target.path)
        self._remove(source)

    def _prune(self, folder: Place) -> None:
        if not self._files.async_impl:
            for path in sorted({folder.path, *self._files.find(folder.path, withdirs=True)}, reverse=True):
                with suppress(OSError):
                    self._files.rmdir(path)
