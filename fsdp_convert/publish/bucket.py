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
from fsdp_convert.publish.staging import NOT_EMPTY, Stage, make_parent, put_file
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


def _is_start_of(part: Place, whole: Place) -> bool:
    """Whether a file is shorter than another, and equal to it as far as it goes."""
    if not part.is_file() or part.size >= whole.size:
        return False
    spans = ((offset, min(_PART_BYTES, part.size - offset)) for offset in range(0, part.size, _PART_BYTES))
    return all(part.read(*span) == whole.read(*span) for span in spans)


class BucketStage(Stage):
    """For a URL, and for a mounted bucket whose files can only be written from start to end."""

    local_files: int = 2  # one is filled while the other is uploaded
    moves_by_copying = True

    def __init__(self, label: str, destination: Place, key: str) -> None:
        super().__init__(label, destination, destination / WORK_SUFFIX, key)
        self._is_s3 = isinstance(destination.store, RemoteStore) and destination.store.is_s3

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
        target = self.folder / name
        settings = {"chunksize": max(_PART_BYTES, file.stat().st_size // _MOST_PARTS + 1)} if self._is_s3 else {}
        with self.reporting():
            make_parent(target)
            self._files.put_file(str(file), target.path, callback=_Stoppable(check), **settings)
        file.unlink()

    def require_room(self, sizes: dict[str, int]) -> None:
        check_space(Path(tempfile.gettempdir()), sum(sorted(sizes.values())[-self.local_files :]), _OTHER_DISK)

    def open(self) -> None:
        """Publishing needs the right to delete, so a lack of it must show before any work is done."""
        super().open()
        with self.reporting():
            put_file(self.work / "probe", NOT_EMPTY)
            self._remove(self.work / "probe")

    def _move(self, moves: list[tuple[Place, Place]]) -> None:
        self._files.invalidate_cache()  # other ranks have written files since
        parallel_map(lambda move: self._move_one(*move), moves)

    def _move_one(self, source: Place, target: Place) -> None:
        make_parent(target)
        try:
            self._files.cp_file(source.path, target.path)
        except NotImplementedError:  # as in SFTP, which can rename instead
            self._files.mv(source.path, target.path)
        except Exception:
            with suppress(Exception):
                self._discard_unfinished(source, target)
            raise
        self._remove(source)

    def _discard_unfinished(self, source: Place, target: Place) -> None:
        """S3 keeps a copy's parts out of sight. A mount stores as much of the file as was written."""
        if self._is_s3:
            self._abort_uploads(target.path)
        elif _is_start_of(target.snapshot(), source.snapshot()):
            self._remove(target)

    def _abort_uploads(self, path: str) -> None:
        """Abort the multipart uploads to a file, or to any within a folder. Their parts are billed until then."""
        bucket, _, key = path.partition("/")
        with suppress(OSError):  # a policy may withhold the right to list or abort them
            for upload in self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key).get("Uploads", []):
                if f"{upload['Key']}/".startswith(f"{key}/"):
                    self._files.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _prune(self, folder: Place) -> None:
        if self._is_s3:
            self._abort_uploads(folder.path)
        super()._prune(folder)
