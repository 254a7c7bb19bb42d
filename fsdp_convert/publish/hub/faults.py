"""When a request to the Hub fails: whether to repeat it, and what to tell the user, with no secret in it."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from huggingface_hub import get_token

from fsdp_convert.errors import ConversionError
from fsdp_convert.publish.record import without_folders

# The client retries file transfers, but neither the commit nor the calls that precede it.
RETRY_WAITS = (2.0, 10.0)
_PASSING_STATUSES = {408, 412, 429, 500, 502, 503, 504}  # 412: another commit moved the branch
NEW_TOKEN = "Make a token with write access in the Hub's settings, then set HF_TOKEN or run `hf auth login`."

_LONGEST_WAIT = 600  # seconds; the Hub counts requests over five minutes
_MOST_RENEWALS = 24  # a token from Trusted Publishers lasts an hour

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


def with_retries(attempt: Callable[[], _T]) -> _T:
    for wait in RETRY_WAITS:
        try:
            return _with_renewals(attempt)
        except Exception as error:
            if _status(error) not in _PASSING_STATUSES and not _is_transfer_fault(error):
                raise
            if (asked := _asked_wait(error)) > _LONGEST_WAIT:
                raise
        if asked > wait:
            _log.warning("The Hub's rate limit was reached. Trying again in %d seconds.", asked)
        time.sleep(max(wait, asked))
    return _with_renewals(attempt)


def _with_renewals(attempt: Callable[[], _T]) -> _T:
    """The client keeps one token for a whole upload. If that expires, the next attempt skips what has arrived."""
    for _ in range(_MOST_RENEWALS):
        token = get_token()
        try:
            return attempt()
        except Exception as error:
            if (_status(error) != 401 and not _is_transfer_fault(error)) or get_token() == token:
                raise
    return attempt()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> Any:
    responses = (getattr(link, "response", None) for link in _chain(error))
    return next((response for response in responses if response is not None), None)


def _status(error: BaseException) -> int | None:
    return None if (response := _response(error)) is None else int(response.status_code)


def _asked_wait(error: BaseException) -> int:
    """The seconds that a 429 says to wait, or 0."""
    if (response := _response(error)) is None or response.status_code != 429:
        return 0
    reset = re.search(r";\s*t=(\d+)", response.headers.get("RateLimit", ""))
    seconds = reset[1] if reset else response.headers.get("Retry-After", "")
    return int(seconds) + 1 if seconds.isdecimal() else 0  # the header rounds down


def _is_transfer_fault(error: BaseException) -> bool:
    """An error with no answer from the Hub. Its class depends on the client's HTTP library, and on Xet."""
    return _status(error) is None and not isinstance(error, ConversionError | ValueError | PermissionError)


def explain(error: Exception) -> str:
    if isinstance(error, ConversionError):
        return str(error)
    status = _status(error)
    said = next((text for link in _chain(error) if (text := getattr(link, "server_message", None))), "")
    answer = f"HTTP {status}: {censored(said)}" if said else f"HTTP {status}"
    if status == 401:
        return f"the Hub rejected the token ({answer}). It is mistyped, expired or revoked. {NEW_TOKEN}"
    if status == 403:
        return (
            f"the Hub refused to write ({answer}). Check the token's write access to the repo, and its storage quota."
        )
    if status == 429:
        wait = f"{asked:,} seconds" if (asked := _asked_wait(error)) else "a few minutes"
        return f"the Hub's rate limit was reached ({answer}). Wait {wait}."
    if status is not None and status >= 500:
        return f"the Hub had a server error ({answer}). Try again later."
    if status is not None:
        return f"the Hub refused the request ({answer})."
    detail = f"{type(error).__name__}: {censored(str(error))}"
    if _is_transfer_fault(error):
        return (
            f"the transfer failed ({detail}). Check the network, any proxy, HF_ENDPOINT and the token's write access."
        )
    return f"{detail}."


def censored(text: str) -> str:
    """`text` in one short line, without the token, the signatures of upload URLs, or local folders."""
    text = re.sub(r"\bhf_([A-Za-z0-9]{16,}|(jwt|oauth)_\S+)|(?<=Bearer )\S+", "<token>", text)
    with suppress(Exception):  # the fault may be that no token can be had
        if token := get_token():
            text = text.replace(token, "<token>")
    text = without_folders(re.sub(r"(://[^\s?]+)\?\S+", r"\1", text))
    return " ".join(text.split())[:300]
