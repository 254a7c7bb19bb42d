"""The output's tokenizer, tried as its user will use it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.messages import cause
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.local_use import local_folder
from fsdp_convert.storage.store import Place

_SIGNS = ("tokenizer_config.json", "tokenizer.json")
_NEEDED = re.compile(r".*(token|vocab|merges|template).*|(generation_)?config\.json|.*\.(model|spm|py)")
_ADVICE = "Pass --tokenizer with the one that was trained with"


def has_tokenizer(folder: Place) -> bool:
    return any((folder / name).is_file() for name in _SIGNS)


@contextmanager
def tokenizer_folder(folder: Place) -> Iterator[Path]:
    """A folder on this machine with the tokenizer's files, for the libraries that read only such folders."""
    with local_folder(folder, filter(_NEEDED.fullmatch, folder.files())) as path:
        yield path


def check_tokenizer(folder: Place, architecture: Architecture, expected: Skeleton) -> tuple[list[Check], int | None]:
    """Warn of a tokenizer that does not load, loses text, or disagrees with the config. Also returns its padding id."""
    if not architecture.reads_text or not has_tokenizer(folder):
        return [], None
    from fsdp_convert.libraries.transformers.tokenizer import round_trips

    notes = expected.notes
    try:
        tokenizer, faults = _loaded(folder, architecture)
        is_whole = round_trips(tokenizer)
    except Exception as error:
        if isinstance(error, ImportError) or _needs_trust(folder, architecture):
            notes.add("note", f"the tokenizer was not tried, since it cannot be loaded here ({cause(error)})")
        else:
            notes.add("warning", f"the output's tokenizer does not load ({cause(error)}). {_ADVICE}")
        return [], None
    if faults:
        with suppress(Exception):  # many published models have such quirks, and their users live with them
            base = expected.base
            faults -= set() if base.is_own_config else _loaded(base.folder, architecture.as_base(base.plain_config))[1]
    if not is_whole:
        faults = {"does not give back the text that it encodes, so its vocabulary is missing or damaged"}
    for fault in sorted(faults):
        notes.add("warning", f"the output's tokenizer {fault}. {_ADVICE}")
    return [] if faults else [Check("tokenizer", "passed", "tokenizer")], tokenizer.pad_token_id


def _needs_trust(folder: Place, architecture: Architecture) -> bool:
    config = folder / "tokenizer_config.json"
    return not architecture.trust_remote_code and config.is_file() and "auto_map" in read_json(config)


def _loaded(folder: Place, architecture: Architecture) -> tuple[Any, set[str]]:
    """The tokenizer in a folder, and the ways in which its special tokens disagree with the model."""
    from fsdp_convert.libraries.transformers.tokenizer import load_tokenizer, stop_tokens

    with tokenizer_folder(folder) as path:
        tokenizer, stops = load_tokenizer(str(path), architecture.trust_remote_code), stop_tokens(str(path))
    rows, faults = architecture.vocabulary, set()
    for role in ("bos", "eos", "pad"):
        if rows and (token := getattr(tokenizer, f"{role}_token_id")) is not None and token >= rows:
            faults.add(f"has the {role} token {token}, beyond the model's {rows} embeddings")
    if architecture.generates and stops and tokenizer.eos_token_id not in (None, *stops):
        faults.add(f"ends a text with token {tokenizer.eos_token_id}, but generation stops only at {stops}")
    return tokenizer, faults
