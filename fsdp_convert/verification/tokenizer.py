"""The output's tokenizer, tried as its user will use it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from fsdp_convert.checkpoint.file_names import TOKENIZER_KINDS, FileKind, file_kind
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.errors import ConversionError
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.messages import cause
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.local_use import local_folder
from fsdp_convert.storage.store import Place

_SIGNS = ("tokenizer_config.json", "tokenizer.json")
_NEEDED = (*TOKENIZER_KINDS, FileKind.CONFIG, FileKind.CODE, FileKind.UNKNOWN)
_ADVICE = "Pass --tokenizer with the one that was trained with"
_EMPTY = "has no vocabulary"
_LOSES_TEXT = "does not give back the text that it encodes"


class _Trial(NamedTuple):
    faults: dict[str, str]  # what is wrong, and any detail that can differ between two tokenizers with that fault
    pad: int | None = None


class _CannotTry(ConversionError):
    """The tokenizer needs a package that is not installed, or code that is not trusted."""


def has_tokenizer(folder: Place) -> bool:
    return any((folder / name).is_file() for name in _SIGNS)


@contextmanager
def tokenizer_folder(folder: Place) -> Iterator[Path]:
    """A folder on this machine with the tokenizer's files, for the libraries that read only such folders."""
    with local_folder(folder, [name for name in folder.files() if file_kind(name) in _NEEDED]) as path:
        yield path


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
    inherited: Collection[str] = ()
    if trial.faults and not base.is_own_config and has_tokenizer(base.folder):
        with suppress(ConversionError):
            inherited = _try(base.folder, architecture.as_base(base.plain_config)).faults.keys() - {_EMPTY}
    for fault, detail in trial.faults.items():
        if fault in inherited:
            notes.add("note", "base-tokenizer-fault", f"like the base's, the output's tokenizer {fault}{detail}")
        else:
            notes.add("warning", "tokenizer-fault", f"the output's tokenizer {fault}{detail}. {_ADVICE}")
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
            faults = [] if round_trips(tokenizer, words) else [_LOSES_TEXT if words else _EMPTY]
        except Exception as error:
            if isinstance(error, ImportError) or _needs_trust(folder, architecture):
                raise _CannotTry(cause(error)) from error
            return _Trial({"does not load": f" ({cause(error)})"})
    if reason := template_fault(tokenizer):
        faults.append(f"has a chat template that does not compile ({reason})")
    rows = architecture.vocabulary
    for role in ("bos", "eos", "pad"):
        if rows and (token := getattr(tokenizer, f"{role}_token_id")) is not None and token >= rows:
            faults.append(f"has the {role} token {token}, beyond the model's {rows} embeddings")
    if architecture.generates and stops and tokenizer.eos_token_id not in (None, *stops):
        faults.append(f"ends a text with token {tokenizer.eos_token_id}, but generation stops only at {stops}")
    return _Trial(dict.fromkeys(faults, ""), tokenizer.pad_token_id)


def _needs_trust(folder: Place, architecture: Architecture) -> bool:
    config = folder / "tokenizer_config.json"
    return not architecture.trust_remote_code and config.is_file() and "auto_map" in read_json(config)
