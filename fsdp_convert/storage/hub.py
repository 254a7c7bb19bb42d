"""A model repo on the Hub as a store: whole files through the cache, and parts of files by ranges."""

import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from fsdp_convert.errors import ModelError
from fsdp_convert.messages import cause
from fsdp_convert.storage.remote import RemoteStore
from fsdp_convert.storage.store import Listing, Place, Store, parallel_map, scatter

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_MARKERS = ("config.json", "model_index.json", "adapter_config.json", "tokenizer_config.json")  # a cached repo has one
_RETRIED = (429, 500, 502, 503, 504)


def _failure(repo: str, revision: str | None, error: Exception) -> ModelError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        reason = (
            "is neither a local folder nor in the Hub's cache, and offline mode is on. Check its spelling, or unset "
            "HF_HUB_OFFLINE"
        )
    elif isinstance(error, errors.GatedRepoError):
        reason = f"is a gated repo. Accept its terms at https://huggingface.co/{repo}, then {_LOG_IN}"
    elif isinstance(error, errors.RevisionNotFoundError):
        reason = f"has no revision {revision!r}. Check --base-revision"
    elif isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        reason = (
            "is neither a local folder nor a Hub repo that you can read. Check its spelling; if it is private, "
            f"{_LOG_IN}"
        )
    elif isinstance(error, errors.HFValidationError):
        reason = "is neither a local folder nor a Hub id such as EleutherAI/pythia-2.8b. Check its spelling"
    else:
        reason = f"cannot be fetched from the Hub ({cause(error)}). Check the network, or pass a local folder"
    return ModelError(f"{repo} {reason}.")


class HubStore(Store):
    """Where the Hub does not answer, the repo is what the cache holds of it."""

    block_bytes = RemoteStore.block_bytes

    def __init__(self, repo: str, revision: str | None, local: Store) -> None:
        super().__init__()
        self.repo, self.revision, self.local = repo, revision, local
        self.offline: str | None = None  # why only the cache is used
        self.card: dict[str, Any] = {}
        self._fetched: dict[str, str] = {}
        try:
            info = hub.model_info(repo, revision=revision, timeout=30)
            self.commit: str = info.sha or revision or "main"
            self.card = info.card_data.to_dict() if info.card_data else {}
        except Exception as error:
            cached = None
            if not isinstance(error, errors.HFValidationError):
                found = (hub.try_to_load_from_cache(repo, name, revision=revision) for name in _MARKERS)
                cached = next((path for path in found if isinstance(path, str)), None)
            if cached is None:
                raise _failure(repo, revision, error) from error
            self._snapshot, self.commit = str(Path(cached).parent), Path(cached).parent.name
            is_chosen = isinstance(error, errors.OfflineModeIsEnabled)
            self.offline = "offline mode is on" if is_chosen else f"the Hub did not serve it ({type(error).__name__})"

    def label(self, path: str) -> str:
        return posixpath.join(self.repo, path).rstrip("/")

    def scan(self, folder: str) -> Listing:
        if self.offline:
            return self.local.scan(posixpath.join(self._snapshot, folder))
        if folder and self.listing(posixpath.dirname(folder)).get(posixpath.basename(folder), 0) is not None:
            return {}  # it is absent, or has a size and so is a file
        try:
            entries = list(hub.list_repo_tree(self.repo, folder or None, revision=self.commit))
        except Exception as error:
            raise _failure(self.repo, self.commit, error) from error
        return {posixpath.basename(entry.path): getattr(entry, "size", None) for entry in entries}

    def local_path(self, path: str) -> Path | None:
        if path not in self._fetched:
            cached = hub.try_to_load_from_cache(self.repo, path, revision=self.commit) if path else None
            if not isinstance(cached, str):
                return None
            self._fetched[path] = cached
        return Path(self._fetched[path])

    def download_weights(self, paths: Iterable[str]) -> None:
        """Download large files, several at once."""
        parallel_map(self._fetch, paths)

    def _fetch(self, path: str) -> None:
        if self.local_path(path) is None:
            self._fetched[path] = self._download(path)

    def _download(self, path: str) -> str:
        try:
            if path in _MARKERS:  # only a download by name tells the cache which commit that name means offline
                named = Path(hub.hf_hub_download(self.repo, path, revision=self.revision))
                if named.parent.name == self.commit:
                    return str(named)
            return os.fspath(hub.hf_hub_download(self.repo, path, revision=self.commit))
        except Exception as error:
            raise _failure(self.repo, self.commit, error) from error

    def read_into(self, path: str, offset: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        if self.local_path(path) is None and length == Place(self, path).size:
            self._fetch(path)
        if local := self.local_path(path):
            return self.local.read_into(str(local), offset, buffers)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}"}
        try:
            url = hub.hf_hub_url(self.repo, path, revision=self.commit)
            response = http_backoff("GET", url, headers=headers, retry_on_status_codes=_RETRIED, timeout=60)
            hf_raise_for_status(response)
        except Exception as error:
            raise _failure(self.repo, self.commit, error) from error
        data = response.content if response.status_code == 206 else response.content[offset : offset + length]
        return scatter(data, buffers, self.label(path))


def looks_like_path(text: str) -> bool:
    """Whether `text` cannot be the id of a repo on the Hub."""
    return not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text)
