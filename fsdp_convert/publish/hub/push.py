"""Push a verified output folder to the Hugging Face Hub, as one commit."""

import logging
import os
import shlex
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, constants, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from fsdp_convert.errors import HubError, VerificationError
from fsdp_convert.publish.hub.card import CARD, model_card
from fsdp_convert.publish.hub.faults import NEW_TOKEN, censored, explain, with_retries
from fsdp_convert.publish.hub.files import is_stale, uploads
from fsdp_convert.publish.record import RECORD, Record, alpha_is_guessed, check_files, read_record

_TIMEOUT = 30.0

_log = logging.getLogger(__name__)


def check_access(repo: str, *, private: bool | None = None) -> None:
    """Raise `HubError` unless a push to `repo` can be expected to work. Nothing is created."""
    _check_id(repo)
    try:
        api = _client()
        with_retries(lambda: _check_write_access(api, repo, private))
    except Exception as error:
        # The client's exceptions can quote request headers, so they stay out of the traceback.
        raise HubError(f"Cannot push to {repo}: {explain(error)}") from None


def push_folder(folder: Path, repo: str, *, private: bool | None, branch: str | None) -> str:
    """Upload the recorded files of `folder`, remove stale weights, and return the commit's URL."""
    _check_id(repo)
    if folder.is_absolute():
        folder = Path(os.path.relpath(folder.resolve()))  # messages end up in shared logs
    record = _pushable_record(folder)
    try:
        api = _client()
        return with_retries(lambda: _push(api, folder, record, repo, private, branch))
    except _WouldPublishError as error:
        raise HubError(f"Cannot push to {repo}: {error} The local folder {folder} is kept.") from None
    except Exception as error:
        raise HubError(
            f"The push to {repo} failed: {explain(error)} The local folder is kept. To finish the job, run:\n"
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
    if constants.is_offline_mode():
        raise HubError("offline mode is on. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE.")
    if not (token := get_token()):
        raise HubError(f"no Hugging Face token was found. {NEW_TOKEN}")
    return HfApi(token=token)


def _check_write_access(api: HfApi, repo: str, private: bool | None) -> None:
    account = api.whoami()
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise HubError(f"the token is read-only. {NEW_TOKEN}")
    repo = repo if "/" in repo else f"{account['name']}/{repo}"
    if info := _find(api, repo):
        _refuse_to_publish(info, private)
        api.auth_check(repo, write=True)
        return
    owner = repo.partition("/")[0]
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", [])}
    if token.get("role") == "fineGrained":
        # Such a token may hide the account's organisations, so its own scopes decide.
        scopes = token.get("fineGrained", {}).get("scoped")
        if scopes is not None and not any(_may_create(scope, owner) for scope in scopes):
            raise HubError(f"the fine-grained token may not create repos under {owner}. {NEW_TOKEN}")
    elif owner.lower() != account["name"].lower() and roles.get(owner.lower(), "read") in ("read", "no_access"):
        raise HubError(
            f"{account['name']} cannot see that repo, and may not create repos under {owner}. "
            f"Check the spelling, or ask {owner} for write access."
        )


def _may_create(scope: dict[str, Any], owner: str) -> bool:
    named = scope.get("entity", {}).get("name", owner)
    return named.lower() == owner.lower() and "repo.write" in scope.get("permissions", ())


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


def _pushable_record(folder: Path) -> Record:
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


def _push(api: HfApi, folder: Path, record: Record, repo: str, private: bool | None, branch: str | None) -> str:
    """One attempt. It starts from what the repo holds now, so it is safe after a commit whose answer was lost."""
    repo = _open_repo(api, repo, private)
    head = _open_branch(api, repo, branch)
    present = set(api.list_repo_files(repo, revision=head))
    contents = uploads(folder, record, keep_card=CARD in present)
    if CARD not in present and CARD not in contents:
        contents[CARD] = model_card(folder, record, repo, branch).encode(errors="replace")
    additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
    deletions = [CommitOperationDelete(name) for name in sorted(present - contents.keys()) if is_stale(name, record)]
    # Otherwise the repo's own .gitignore would drop files from the commit without a word.
    api.preupload_lfs_files(repo, additions, revision=branch, free_memory=False, gitignore_content="# nothing\n")
    step = record.source.get("step")
    commit = api.create_commit(
        repo,
        [*additions, *deletions],
        commit_message=f"Upload {'weights' if step is None else f'step {step}'} with fsdp-convert",
        revision=branch,
        parent_commit=head,
    )
    return commit.commit_url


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


def _open_branch(api: HfApi, repo: str, branch: str | None) -> str | None:
    """Create the branch if it is absent, and return its last commit."""
    try:
        return api.model_info(repo, revision=branch, timeout=_TIMEOUT).sha
    except RevisionNotFoundError:
        if branch is None:
            raise
    api.create_branch(repo, branch=branch, exist_ok=True)
    return api.model_info(repo, revision=branch, timeout=_TIMEOUT).sha


def _push_command(folder: Path, repo: str, private: bool | None, branch: str | None) -> str:
    words = ["fsdp-convert", "push", f"./{folder}" if str(folder).startswith("-") else str(folder), repo]
    words += ["--branch", branch] if branch else []
    words += [] if private is None else ["--private" if private else "--public"]
    return shlex.join(words)
