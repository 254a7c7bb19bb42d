"""Which release of a model library is installed, and what to tell a user whose checkpoint needs a later one."""

import re
from functools import cache
from importlib.metadata import version

from fsdp_convert.errors import ModelError

Release = tuple[int, ...]

_NEWEST_TESTED = {"transformers": (5, 27), "peft": (0, 22)}
_REMEDY = (
    "Upgrade {}, or leave this environment as it is and give fsdp-convert an isolated install: `pipx install .` or "
    "`uv tool install .` in its clone (see docs/troubleshooting.md)."
)


def release_of(text: object) -> Release:
    """The major and minor numbers of a version. Text that holds none gives (), which is older than any release."""
    found = re.match(r"(\d{1,9})\.(\d{1,9})", str(text))
    return tuple(map(int, found.groups())) if found else ()


@cache
def installed(library: str) -> Release:
    return release_of(version(library))


def _newer(library: str) -> str:
    return f"a newer {library} than the installed {version(library)}"


def needs_newer(library: str, finding: str) -> ModelError:
    """`finding` is a sentence, without its full stop, that says what the installed release cannot read."""
    return ModelError(f"{finding}. That needs {_newer(library)}. {_REMEDY.format(library)}")


def may_need_newer(library: str) -> str:
    """Sentences to add to a refusal that a later release of the library might not give. Empty if none is known."""
    if installed(library) >= _NEWEST_TESTED[library]:
        return ""
    return f" If training ran with {_newer(library)}, converting needs that too. {_REMEDY.format(library)}"
