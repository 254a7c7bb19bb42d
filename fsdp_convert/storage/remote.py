"""Object storage through fsspec, and the choice of store for what the user typed."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import cause
from fsdp_convert.storage.store import Listing, Place, Store, scatter

_URL = re.compile(r"([a-z][a-z0-9]+)://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class RemoteStore(Store):
    band_bytes = 8 << 20  # a request's latency must be spread over many bytes

    def __init__(self, protocol: str) -> None:
        import fsspec

        super().__init__()
        self.protocol = protocol
        settings = {"config_kwargs": {"max_pool_connections": 64}} if _EXTRAS.get(protocol) == "s3" else {}
        if settings.keys() & fsspec.config.conf.get(protocol, {}).keys():
            settings = {}
        try:
            self._files = fsspec.filesystem(protocol, skip_instance_cache=True, **settings)
        except (ImportError, ValueError) as error:
            extra = f" Install fsdp-convert's [{_EXTRAS[protocol]}] extra." if protocol in _EXTRAS else ""
            raise CheckpointError(f"{protocol}:// cannot be read here ({cause(error)}).{extra}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self.protocol,)

    def snapshot(self) -> Store:
        return RemoteStore(self.protocol)

    def label(self, path: str) -> str:
        return f"{self.protocol}://{path}"

    def scan(self, folder: str) -> Listing:
        if not folder:
            return {}
        try:
            found = self._files.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError, NotImplementedError, ValueError):
            return {}  # the last two are how the Hub refuses to list an owner, which is a repo's parent
        except PermissionError as error:
            if self._listings:
                return {}  # access can be limited to the checkpoint's own prefix
            raise self._failure(folder, error) from error
        except Exception as error:
            raise self._failure(folder, error) from error
        inside = [entry for entry in found if entry["name"].strip("/") != folder.strip("/")]
        return {
            posixpath.basename(entry["name"].rstrip("/")): None if entry["type"] == "directory" else entry["size"]
            for entry in inside
        }

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        end = offset + sum(map(len, buffers))
        # The others open a buffered file for each request, which would read megabytes ahead and throw them away.
        settings = {} if self._files.async_impl else {"cache_type": "none"}
        try:
            data = self._files.cat_file(path, start=offset, end=end, **settings)
        except Exception as error:
            raise self._failure(path, error) from error
        scatter(data, buffers, self.label(path))

    def _failure(self, path: str, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self.label(path)} cannot be read ({cause(error)}). Check the address, the credentials and the network."
        )


def is_url(text: str) -> bool:
    return bool(_URL.match(text)) and not text.startswith("file://")


def absolute(text: str) -> str:
    # Not resolved: the name that the user typed carries the step, and its parent is the run folder.
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH100, PTH111


def open_place(text: str, local: Store) -> Place:
    if is_url(text):
        protocol, _, path = text.partition("://")
        return Place(RemoteStore(protocol), path.rstrip("/"))
    return Place(local, absolute(text))
