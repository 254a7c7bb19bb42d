"""When a request to the Hub fails: whether to repeat it, and what to tell the user, with no secret in it."""

import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub import get_token

from fsdp_convert.errors import ConversionError
from fsdp_convert.publish.record import without_folders

# The client retries file transfers, but neither the commit nor the calls that precede it.
RETRY_WAITS = (2.0, 10.0)
_PASSING_STATUSES = {408, 412, 429, 500, 502, 503, 504}  # 412: another commit moved the branch
NEW_TOKEN = "Make a token with write access in the Hub's settings, then set HF_TOKEN or run `hf auth login`."

_T = TypeVar("_T")


def with_retries(attempt: Callable[[], _T]) -> _T:
    for wait in RETRY_WAITS:
        try:
            return attempt()
        except Exception as error:
            if _status(error) not in _PASSING_STATUSES and not _is_network_fault(error):
                raise
        time.sleep(wait)
    return attempt()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    responses = (getattr(link, "response", None) for link in _chain(error))
    return next((int(response.status_code) for response in responses if response is not None), None)


def _is_network_fault(error: BaseException) -> bool:
    # By name, since versions 1 and 2 of the client take this class from different HTTP libraries.
    kinds = {kind.__name__ for link in _chain(error) for kind in type(link).__mro__}
    return bool(kinds & {"TransportError", "ConnectionError"})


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
        return f"the Hub's rate limit was reached ({answer}). Wait a few minutes."
    if status is not None and status >= 500:
        return f"the Hub had a server error ({answer}). Try again later."
    if status is not None:
        return f"the Hub refused the request ({answer})."
    detail = f"{type(error).__name__}: {censored(str(error))}"
    if _is_network_fault(error):
        return f"the Hub could not be reached ({detail}). Check the network, any proxy, and HF_ENDPOINT."
    return f"{detail}."


def censored(text: str) -> str:
    """`text` in one short line, without the token, the signatures of upload URLs, or local folders."""
    text = re.sub(r"\bhf_[A-Za-z0-9]{16,}|(?<=Bearer )\S+", "<token>", text)
    if token := get_token():
        text = text.replace(token, "<token>")
    text = without_folders(re.sub(r"(://[^\s?]+)\?\S+", r"\1", text))
    return " ".join(text.split())[:300]
