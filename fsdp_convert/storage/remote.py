"""Object storage through fsspec, and the choice of store for what the user typed."""

import os
import posixpath
import re
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any

from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import cause
from fsdp_convert.storage.store import FileVersion, Listing, Place, Store, scatter

_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+]+://")
_PASSWORD = re.compile(r"(://[^/:@]*):[^/]*@")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_S3_SETTINGS = {
    "config_kwargs": {"max_pool_connections": 64, "read_timeout": 120},  # joining or copying a shard's parts is slow
    "max_paths": 32,  # cached listings
}
# fsspec leaves the names of these fields to each file system.
_VERSION_FIELDS = ("generation", "ETag", "etag", "blob_id")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "created")
_CLIENTS: dict[tuple[type, str], Any] = {}  # each has its own credentials and connections, which are slow to get


def _version(entry: dict[str, Any]) -> FileVersion:
    time = next(filter(None, map(entry.get, _TIME_FIELDS)), None)
    modified = time.timestamp() if isinstance(time, datetime) else time if isinstance(time, int | float) else None
    tag = next(filter(None, map(entry.get, _VERSION_FIELDS)), time)
    return FileVersion(entry["size"], tag and str(tag).strip('"'), modified)


def _is_refusal(error: Exception) -> bool:
    """gcsfs refuses with a bare `OSError` or a `ValueError`, and the Hub will not list the owner of a repo."""
    is_bare = type(error) is OSError and error.errno is None
    return is_bare or isinstance(error, PermissionError | ValueError | NotImplementedError)


def _connect(url: str) -> tuple[Any, str]:
    """A URL's client and its path. URLs share a client unless they differ in options, such as a host or an account.

    fsspec's own cache would not do: it has a client for each thread, and shares them with the host program.
    """
    import fsspec

    protocol = url.partition("://")[0]
    is_s3, configured = _EXTRAS.get(protocol) == "s3", fsspec.config.conf.get(protocol, {})
    settings = {name: value for name, value in _S3_SETTINGS.items() if is_s3 and name not in configured}
    connect = partial(fsspec.core.url_to_fs, url, skip_instance_cache=True, **settings)
    if "::" in url:  # a file system on top of another, such as an archive
        return connect()  # type: ignore[no-any-return]
    kind = fsspec.get_filesystem_class(protocol)
    if (key := (kind, repr(kind._get_kwargs_from_urls(url)))) not in _CLIENTS:
        _CLIENTS[key] = connect()[0]
    return _CLIENTS[key], kind._strip_protocol(url)


def forget_clients() -> None:
    """Let the next call of a verb read its credentials and endpoints afresh."""
    _CLIENTS.clear()


os.register_at_fork(after_in_child=forget_clients)


class RemoteStore(Store):
    """The file system that a URL names."""

    block_bytes = 8 << 20  # a request's latency must be spread over many bytes

    def __init__(self, url: str, opened: tuple[Any, str] | None = None) -> None:
        super().__init__()
        self._url, self.protocol = url, url.partition("://")[0]
        self.is_s3 = _EXTRAS.get(self.protocol) == "s3"
        shown = without_password(url).rstrip("/")
        try:
            self.files, root = opened or _connect(url)
        except Exception as error:
            is_absent = isinstance(error, ImportError) and self.protocol in _EXTRAS
            advice = f"Install fsdp-convert's [{_EXTRAS[self.protocol]}] extra" if is_absent else "Check the address"
            raise CheckpointError(f"{shown} cannot be opened ({without_password(cause(error))}). {advice}.") from error
        self.root: str = root.rstrip("/")
        is_suffix = shown.endswith(self.root.lstrip("/"))
        self._prefix = shown.removesuffix(self.root.lstrip("/")) if is_suffix else f"{self.protocol}://"

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStore, (self._url,), {"_versions": self._versions}

    def snapshot(self) -> "RemoteStore":
        return RemoteStore(self._url, (self.files, self.root))

    def label(self, path: str) -> str:
        return self._prefix + path.lstrip("/")

    def scan(self, folder: str) -> Listing:
        listing: Listing = {}
        for name, entry in self._list(folder).items():
            listing[name] = None if entry["type"] == "directory" else entry["size"]
            if listing[name] is not None:
                self._versions.setdefault(posixpath.join(folder, name), _version(entry))
        return listing

    def _list(self, folder: str) -> dict[str, dict[str, Any]]:
        if not folder:
            return {}
        try:
            if self.is_s3:  # snapshots share their client, so each must list past its cache
                found = self.files.ls(folder, detail=True, refresh=True)
            else:
                self.files.invalidate_cache(folder)
                found = self.files.ls(folder, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except Exception as error:
            if _is_refusal(error) and not f"{folder}/".startswith(f"{self.root}/"):
                return {}  # access can be limited to the prefix that the user named
            raise self._failure(folder, error) from error
        inside = (entry for entry in found if entry["name"].strip("/") != folder.strip("/"))
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in inside}

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        self.listing(posixpath.dirname(path))
        length = sum(map(len, buffers))
        try:
            data = self._read_from_s3(path, offset, length) if self.is_s3 else self._read(path, offset, length)
        except CheckpointError:
            raise
        except FileNotFoundError as error:
            raise self._changed(path, "vanished or changed") from error
        except Exception as error:
            raise self._failure(path, error) from error
        scatter(data, buffers, self.label(path))

    def _read_from_s3(self, path: str, offset: int, length: int) -> bytes:
        """An open file of s3fs sends its ETag with each request, and S3 refuses the request if the ETag is stale."""
        from s3fs.utils import FileExpired

        with self.files.open(path, "rb", cache_type="none") as file:
            self._compare(path, _version(file.details))
            file.seek(offset)
            try:
                data: bytes = file.read(length)
            except FileExpired as error:
                raise self._changed(path) from error
        return data

    def _read(self, path: str, offset: int, length: int) -> bytes:
        # The others open a buffered file for each request, which would read megabytes ahead and throw them away.
        settings: dict[str, object] = {} if self.files.async_impl else {"cache_type": "none"}
        if version := self._versions.get(path):
            if _EXTRAS.get(self.protocol) == "gcs":
                settings["generation"] = version.tag
            if length < version.size:
                self._read_in_parts.add(path)
        data: bytes = self.files.cat_file(path, start=offset, end=offset + length, **settings)
        return data

    def check_unchanged(self) -> None:
        """Where a request cannot name a version, equal listings before and after the reads prove the same."""
        if paths := sorted(self._read_in_parts):
            now = self.snapshot()
            for path in paths:
                if not Place(now, path).is_file():
                    raise self._changed(path, "vanished")
                self._compare(path, now._versions[path])

    def _failure(self, path: str, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self.label(path)} cannot be read ({without_password(cause(error))}). "
            "Check the address, the credentials and the network."
        )


def is_url(text: str) -> bool:
    return bool(_URL.match(text)) and not text.startswith("file://")


def without_password(text: str) -> str:
    return _PASSWORD.sub(r"\1@", text)


def absolute(text: str) -> str:
    # Not resolved: the name that the user typed carries the step, and its parent is the run folder.
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH100, PTH111


def open_place(text: str, local: Store) -> Place:
    """A URL in a store of its own, or a path in `local`."""
    if is_url(text):
        store = RemoteStore(text)
        return Place(store, store.root)
    return Place(local, absolute(text))
