"""The output's tokenizer, tried as its user will use it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fsdp_convert.checkpoint.file_names import TOKENIZER_KINDS, FileKind, file_kind
from fsdp_convert.errors import ConversionError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.messages import cause
from fsdp_convert.plan.tokenizer import has_tokenizer
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place

_NEEDED = (*TOKENIZER_KINDS, FileKind.CONFIG, FileKind.CODE, FileKind.UNKNOWN)
_ADVICE = "Pass --tokenizer with the one that was trained with"


class _Trial(NamedTuple):
    faults: dict[str, str]  # what is wrong, by the code of its note
    pad: int | None = None


class _CannotTry(ConversionError):
    """The tokenizer needs a package that is not installed, or code that is not trusted."""


@contextmanager
def tokenizer_folder(folder: Place) -> Iterator[Path]:
    """A folder on this machine with the tokenizer's files, for the libraries that read only such folders."""
    if folder.local is not None and folder.local.is_dir():  # files that are held open outlive their folder
        yield folder.local
        return
    with tempfile.TemporaryDirectory(prefix="fsdp-convert-") as temporary:
        for name in folder.files():
            if file_kind(name) in _NEEDED:
                Path(temporary, name).write_bytes((folder / name).read())
        yield Path(temporary)


def check_tokenizer(folder: Place, architecture: Architecture, expected: Skeleton) -> tuple[list[Check], int | None]:
    """Warn of a tokenizer that does not load, loses text, or disagrees with the config. Also returns its padding id.

    A fault that the base's tokenizer has too is only a note: the output is a drop-in, and many models have quirks.
    """
    if not architecture.reads_text or not has_tokenizer(folder):
        return [], None
    base, notes = expected.base, expected.notes
    try:
        trial = _try(folder, architecture)
    except _CannotTry as error:
        notes.add(
            "note", "tokenizer-not-tried", f"the tokenizer was not tried, since it cannot be loaded here ({error})"
        )
        return [], None
    in_base: dict[str, str] = {}
    if trial.faults and not base.is_own_config and has_tokenizer(base.folder):
        with suppress(ConversionError):
            in_base = _try(base.folder, architecture.as_base(base.plain_config)).faults
    for code, fault in trial.faults.items():
        # A loader's error names its folder, so two of those are never worded alike.
        is_inherited = in_base.get(code) == fault or (code == "tokenizer-unloadable" and code in in_base)
        if is_inherited and code != "tokenizer-empty":
            notes.add("note", code, f"like the base's, the output's tokenizer {fault}")
        else:
            notes.add("warning", code, f"the output's tokenizer {fault}. {_ADVICE}")
    return [] if trial.faults else [Check("tokenizer", "passed", "tokenizer")], trial.pad


def _try(folder: Place, architecture: Architecture) -> _Trial:
    from fsdp_convert.libraries.transformers.tokenizer import (
        load_tokenizer,
        round_trips,
        sample_words,
        stop_tokens,
        template_fault,
    )

    with tokenizer_folder(folder) as path:
        try:
            tokenizer, stops = load_tokenizer(str(path), architecture.trust_remote_code), stop_tokens(str(path))
            words = sample_words(tokenizer)
            keeps_text = round_trips(tokenizer, words)
        except Exception as error:
            if isinstance(error, ImportError) or _needs_trust(folder, architecture):
                raise _CannotTry(cause(error)) from error
            return _Trial({"tokenizer-unloadable": f"does not load ({cause(error)})"})
    faults = {}
    if not keeps_text and words:
        faults["tokenizer-loses-text"] = "does not give back the text that it encodes"
    elif not keeps_text:
        faults["tokenizer-empty"] = "has no vocabulary"
    if reason := template_fault(tokenizer):
        faults["template-broken"] = f"has a chat template that does not compile ({reason})"
    rows = architecture.vocabulary
    for role in ("bos", "eos", "pad"):
        if rows and (token := getattr(tokenizer, f"{role}_token_id")) is not None and token >= rows:
            faults[f"{role}-out-of-range"] = f"has the {role} token {token}, beyond the model's {rows} embeddings"
    if architecture.generates and stops and (eos := tokenizer.eos_token_id) not in (None, *stops):
        faults["eos-does-not-stop"] = f"ends a text with token {eos}, but generation stops only at {stops}"
    return _Trial(faults, tokenizer.pad_token_id)


def _needs_trust(folder: Place, architecture: Architecture) -> bool:
    config = folder / "tokenizer_config.json"
    return not architecture.trust_remote_code and config.is_file() and "auto_map" in read_json(config)
