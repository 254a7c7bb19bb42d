"""Push a verified output folder to the Hugging Face Hub, as one commit."""

import io
import json
import logging
import os
import re
import shlex
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    constants,
    get_token,
)
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id
from zlib_ng.zlib_ng import crc32

from fsdp_convert.checkpoint.file_names import read_by_loaders
from fsdp_convert.errors import HubError, VerificationError
from fsdp_convert.messages import size_text, some
from fsdp_convert.options import StrPath
from fsdp_convert.publish.hub.card import CARD, model_cards, with_summary
from fsdp_convert.publish.hub.faults import NEW_TOKEN, censored, explain, with_retries
from fsdp_convert.publish.record import (
    RECORD,
    Record,
    alpha_is_guessed,
    check_files,
    file_entry,
    read_record,
    without_folders,
)
from fsdp_convert.storage.remote import RemoteStore, is_url, open_place
from fsdp_convert.storage.store import LocalStore, Place

_TIMEOUT = 30.0
_FREE_PRIVATE_BYTES = 100 * 10**9  # for all of a free user's or organisation's private repos together
_PATH_KEY = re.compile(r"(name_or_path|_file|_path|_dir)$")

_log = logging.getLogger(__name__)


def check_access(repo: str, *, private: bool | None = None) -> None:
    """Raise `HubError` if the Hub says that a push to `repo` would fail. Nothing is created."""
    _check_id(repo)
    try:
        api = _client()
        with_retries(lambda: _check_write_access(api, repo, private))
    except Exception as error:
        # The client's exceptions can quote request headers, so they stay out of the traceback.
        raise HubError(f"Cannot push to {repo}: {explain(error)}") from None


def warn_of_quota(repo: str, size: int, *, private: bool | None) -> None:
    """Warn if that many more bytes would exceed a free account's private storage.

    The Hub tells an account's plan and what it stores, but not its limit, which a grant may have raised.
    """
    with suppress(Exception):  # the push itself reports what is wrong with the token or the network
        api = _client()
        account = api.whoami()
        name = repo.rpartition("/")[0] or account["name"]
        owner = next(each for each in (account, *account.get("orgs", ())) if each["name"].lower() == name.lower())
        if not {"isPro", "canPay"} & owner.keys() or any(map(owner.get, ("isPro", "isEnterprise", "plan"))):
            return
        info = _find(api, f"{name}/{repo.rpartition('/')[2]}")
        is_private = info.private if info else private is not False
        if (
            is_private
            and (used := _private_bytes(api, None if owner is account else name)) + size > _FREE_PRIVATE_BYTES
        ):
            _log.warning(
                f"The Hub will probably refuse to store {size_text(size)} more in {repo}: a free account has "
                f"{size_text(_FREE_PRIVATE_BYTES)} for private repos, and {name} uses at least {size_text(used)}. "
                "Free some, upgrade the account, or use a public repo. The output is kept either way."
            )


def _private_bytes(api: HfApi, organisation: str | None) -> int:
    """Nothing is counted where the client is too old to ask, or the token may not read the account's settings."""
    with suppress(Exception):
        return sum(repo.storage for repo in api.list_user_repos(organisation) if repo.visibility == "private")
    return 0


def push_folder(output: StrPath, repo: str, *, private: bool | None, branch: str | None) -> str:
    """Upload the recorded files of a folder or URL, remove the stale ones, and return the commit's URL."""
    _check_id(repo)
    folder = open_place(os.fspath(output), LocalStore())
    if folder.local:
        folder = Place(folder.store, os.path.relpath(folder.local.resolve()))  # messages end up in shared logs
    record = _pushable_record(folder)
    try:
        api = _client()
        return with_retries(lambda: _push(api, folder, record, repo, private, branch))
    except _WouldPublishError as error:
        raise HubError(f"Cannot push to {repo}: {error} {folder} is kept.") from None
    except Exception as error:
        raise HubError(
            f"The push to {repo} failed: {explain(error)} The output is kept. To finish the job, run:\n"
            f"  {_push_command(folder, repo, private, branch)}"
        ) from None


class _WouldPublishError(HubError):
    """A refusal that repeating the same command cannot cure."""


def _check_id(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise HubError(
            f"{censored(repo)!r} is not a Hub repo id. Write it as `owner/name`, in letters, digits, `-`, `_` and `.`."
        ) from None


def _client() -> HfApi:
    if constants.HF_HUB_OFFLINE:
        raise HubError("offline mode is on. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE.")
    if not get_token():
        raise HubError(f"no Hugging Face token was found. {NEW_TOKEN}")
    return HfApi(token=True)  # the client then looks the token up for each call, and renews one that expires


def _ask(api: HfApi, method: str, route: str, **request: Any) -> Any:
    """For the routes that older clients have no public call for."""
    headers = build_hf_headers(token=api.token)
    return get_session().request(method, f"{api.endpoint}/api/{route}", headers=headers, timeout=_TIMEOUT, **request)


def _check_write_access(api: HfApi, repo: str, private: bool | None) -> None:
    """Whether a new repo may be created is known only by creating it."""
    account = api.whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise HubError(f"the token is read-only. {NEW_TOKEN}")
    if info := _find(api, repo if "/" in repo else f"{account['name']}/{repo}"):
        _refuse_to_publish(info, private)
        hf_raise_for_status(_ask(api, "GET", f"models/{info.id}/auth-check/write"))


def _find(api: HfApi, repo: str) -> ModelInfo | None:
    try:
        return api.model_info(repo, timeout=_TIMEOUT)
    except RepositoryNotFoundError:
        return None


def _refuse_to_publish(info: ModelInfo, private: bool | None) -> None:
    if private and not info.private:
        raise _WouldPublishError(
            "the repo exists and is public, but --private was given. "
            "Make it private in its settings, choose another name, or leave out --private."
        )


def _pushable_record(folder: Place) -> Record:
    record = read_record(folder)
    if record is None:
        raise VerificationError(
            f"{folder} has no {RECORD}, so it is not a verified output. Push a folder that fsdp-convert wrote."
        )
    if record.kind == "resume":
        raise HubError(f"{folder} is for resuming training, and is not a model. Convert the checkpoint and push that.")
    if alpha_is_guessed(folder, record):
        raise VerificationError(
            f"{folder} has a guessed lora_alpha ({record.guessed_lora_alpha:g}), and a wrong one scales the adapter "
            "wrongly for all who download it. Correct lora_alpha in adapter_config.json, "
            "or convert again with --lora-alpha."
        )
    check_files(folder, record)
    return record


def _push(api: HfApi, folder: Place, record: Record, repo: str, private: bool | None, branch: str | None) -> str:
    """One attempt. It starts from what the repo holds now, so it is safe after a commit whose answer was lost."""
    repo = _open_repo(api, repo, private)
    try:
        head = api.model_info(repo, revision=branch, timeout=_TIMEOUT).sha
    except RevisionNotFoundError:
        if branch is None:
            raise
        return _create_branch(api, folder, record, repo, branch)
    present = set(api.list_repo_files(repo, revision=head))
    earlier, card = _earlier_push(api, repo, head, present)
    if card is None or (earlier and _is_unedited(card, earlier, repo, branch)):
        card = _accepted_card(api, folder, record, repo, branch)
    else:
        card = with_summary(card, record)
    contents = _uploads(folder, record, card)
    others = present - contents.keys()
    stale = sorted({*read_by_loaders(others, contents), *others.intersection(earlier.files if earlier else ())})
    commit = _commit(api, repo, branch, head, record, contents, stale)
    if stale:
        _log.warning("Removed %s from %s, since they belong to the model that was there.", some(stale, 8), repo)
    return commit.commit_url


def _create_branch(api: HfApi, folder: Place, record: Record, repo: str, branch: str) -> str:
    """A new branch is a copy of main, model and card included. So the commit is made elsewhere, and then named."""
    contents = _uploads(folder, record, _accepted_card(api, folder, record, repo, branch))
    scratch = f"fsdp-convert-upload-{crc32(branch.encode()):08x}"  # the next attempt clears one that a kill leaves
    try:
        api.create_branch(repo, branch=scratch, exist_ok=True)
        head = api.model_info(repo, revision=scratch, timeout=_TIMEOUT).sha
        inherited = set(api.list_repo_files(repo, revision=head)) - {*contents, ".gitattributes"}
        commit = _commit(api, repo, scratch, head, record, contents, sorted(inherited))
        api.create_branch(repo, branch=branch, revision=commit.oid)
    finally:
        with suppress(Exception):
            api.delete_branch(repo, branch=scratch)
    return commit.commit_url


def _commit(
    api: HfApi,
    repo: str,
    branch: str | None,
    head: str | None,
    record: Record,
    contents: dict[str, Place | bytes],
    stale: list[str],
) -> CommitInfo:
    additions = [_addition(name, content) for name, content in contents.items()]
    # Otherwise the repo's own .gitignore would drop files from the commit without a word.
    api.preupload_lfs_files(repo, additions, revision=branch, free_memory=False, gitignore_content="# nothing\n")
    step = record.source.get("step")
    return api.create_commit(
        repo,
        [*additions, *map(CommitOperationDelete, stale)],
        commit_message=f"Upload {'weights' if step is None else f'step {step}'} with fsdp-convert",
        revision=branch,
        parent_commit=head,
    )


def _earlier_push(api: HfApi, repo: str, head: str | None, present: set[str]) -> tuple[Record | None, bytes | None]:
    """The record and the card that a commit holds, if it does."""
    with tempfile.TemporaryDirectory(prefix="fsdp-convert-") as folder:
        for name in present & {RECORD, CARD}:
            api.hf_hub_download(repo, name, revision=head, local_dir=folder)
        card = Path(folder, CARD).read_bytes() if CARD in present else None
        with suppress(VerificationError):
            return read_record(Place(LocalStore(), folder)), card
        return None, card


def _is_unedited(card: bytes, earlier: Record, repo: str, branch: str | None) -> bool:
    """Whether a card is as the push of that record left it, on this branch or on the main one that it was made from."""
    if earlier.files.get(CARD) == file_entry(len(card), crc32(card)):
        return True
    return card.decode(errors="replace") in chain(model_cards(earlier, repo, branch), model_cards(earlier, repo))


def _addition(name: str, content: Place | bytes) -> CommitOperationAdd:
    if isinstance(content, bytes):
        return CommitOperationAdd(name, content)
    if isinstance(store := content.store, RemoteStore):  # the client takes no other class of file
        return CommitOperationAdd(name, io.BufferedReader(store.files.open(content.path, "rb")))
    return CommitOperationAdd(name, content.path)


def _accepted_card(api: HfApi, folder: Place, record: Record, repo: str, branch: str | None) -> bytes | None:
    """The first card whose metadata the Hub takes. It would refuse any other only at the commit, after the upload."""
    own = [(folder / CARD).read()] if CARD in record.files else []
    for card in chain(own, (text.encode(errors="replace") for text in model_cards(record, repo, branch))):
        request = {"content": card.decode(errors="replace"), "repoType": "model"}
        if (response := _ask(api, "POST", "validate-yaml", json=request)).status_code != 400:
            hf_raise_for_status(response)
            return card
    return None


def _open_repo(api: HfApi, repo: str, private: bool | None) -> str:
    """Create the repo if it is absent, and return its full id."""
    repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
    info = _find(api, repo)
    if info is None:
        api.create_repo(repo, private=private is not False, exist_ok=True)
        info = api.model_info(repo, timeout=_TIMEOUT)
    _refuse_to_publish(info, private)
    if private is False and info.private:
        _log.warning("%s stays private: --public applies to new repos. Change that in the repo's settings.", repo)
    return info.id


def _push_command(folder: Place, repo: str, private: bool | None, branch: str | None) -> str:
    words = ["fsdp-convert", "push", f"./{folder}" if str(folder).startswith("-") else str(folder), repo]
    words += ["--branch", branch] if branch else []
    words += [] if private is None else ["--private" if private else "--public"]
    return shlex.join(words)


def _uploads(folder: Place, record: Record, card: bytes | None) -> dict[str, Place | bytes]:
    """The recorded files without local paths, the card, and a record whose checksums are of those bytes."""
    with_card = CARD in record.files and card == (folder / CARD).read()
    files = {name: entry for name, entry in record.files.items() if with_card or name != CARD}
    contents: dict[str, Place | bytes] = {name: folder / name for name in files}
    for name in files:
        if name.endswith(".json"):
            contents[name] = data = _without_local_paths((folder / name).read(), (record.base or {}).get("id"))
            files[name] = file_entry(len(data), crc32(data))
    if card is not None:
        contents[CARD] = card
    return contents | {RECORD: replace(record, files=files, guessed_lora_alpha=None).to_bytes()}


def _without_local_paths(data: bytes, base_id: str | None) -> bytes:
    changed = False

    def clean(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal changed
        for key, value in list(fields.items()):
            if isinstance(value, str) and _PATH_KEY.search(key) and _is_private(value):
                changed = True
                # A folder's bare name could be someone else's repo, and loaders find their own files.
                if key == "base_model_name_or_path":
                    fields[key] = base_id
                else:
                    del fields[key]
        return fields

    try:
        document = json.loads(data, object_hook=clean)
    except ValueError:
        return data
    return (json.dumps(document, indent=2) + "\n").encode() if changed else data


def _is_private(path: str) -> bool:
    is_local = path.startswith(("/", "~", "file://")) or PureWindowsPath(path).is_absolute()
    return is_local or (is_url(path) and without_folders(path) != path)
