"""Wrapping lines at spaces only, so that no word, path, option or quoted command is split."""

import os
import re
import textwrap
from typing import IO

_NARROWEST = 40
_QUOTED = re.compile(r"`[^`]*`")
_FIXED_SPACE = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


def wrapped(text: str, stream: IO[str] | None, *, indent: int = 0, starts_at: int = 0) -> str:
    """Fit prose to the terminal, with further lines indented. For a file or a pipe, lines stay whole for grep.

    `starts_at` is the column in which the text will begin.
    """
    if stream is None or not stream.isatty():
        return text
    width = max(os.get_terminal_size(stream.fileno()).columns or 80, _NARROWEST)
    wrapper = textwrap.TextWrapper(width, " " * starts_at, " " * indent, break_long_words=False, break_on_hyphens=False)
    lines = (_QUOTED.sub(lambda match: match[0].replace(" ", _FIXED_SPACE), line) for line in text.split("\n"))
    return "\n".join(wrapper.fill(line)[starts_at:] for line in lines).replace(_FIXED_SPACE, " ")
