"""The files beside the weights that make an output a drop-in for its base."""

import json
import re
from typing import Any

import torch

from fsdp_convert.checkpoint.base import open_repo
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.damage import parsing, read_json
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.options import StrPath
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import LocalStore, Place

_VOCABULARY = (
    r"tokenizer\.json|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model(\.v\d+)?|"
    r".*\.(spm|tiktoken)|tiktoken\.model|(.*_)?vocab(-\w+)?\.(json|txt)|tekken\.json"
)
_TOKENIZER = re.compile(
    rf"{_VOCABULARY}|(tokenizer_config|special_tokens_map|added_tokens|normalizer)\.json|merges\.txt|bpe\.codes"
)
_TEMPLATES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja")
_PROCESSOR = re.compile(r"\w*processor_config\.json")
_LEGAL = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY|COPYING)[\w.-]*", re.IGNORECASE)
_SENTENCE_TRANSFORMERS = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers)\.json|\d_Pooling/config\.json"
)
_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def json_bytes(document: Any) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode()


def _take(folder: Place, pattern: re.Pattern[str], *, trusted: bool = True) -> dict[str, bytes]:
    subfolders = [name for name in folder.folders() if re.fullmatch(r"additional_chat_templates|\d_Pooling", name)]
    names = [*folder.files(), *(f"{sub}/{name}" for sub in subfolders for name in (folder / sub).files())]
    files = {}
    for name in filter(pattern.fullmatch, names):
        place = folder / name
        if not trusted and place.local and folder.local:
            target = place.local.resolve()
            if "blobs" not in target.parts[-2:] and not target.is_relative_to(folder.local.resolve().parent):
                raise CheckpointError(
                    f"{place} is a link to a file outside the run's folder, which is not copied from a checkpoint "
                    "unasked. If it is meant, pass its folder as --tokenizer."
                )
        files[name] = place.read()
        if name.endswith(".json"):  # transformers does not read a BOM or UTF-16
            with parsing(place):
                files[name] = files[name].decode(json.detect_encoding(files[name])).encode()
    return files


def _has_tokenizer(folder: Place) -> bool:
    return any(re.fullmatch(rf"{_VOCABULARY}|tokenizer_config\.json", name) for name in folder.files())


def _own_folders(checkpoint: Checkpoint) -> list[Place]:
    records = checkpoint.records
    folders = [*records.folders, *([records.run_folder] if records.run_folder else [])]
    return [place for folder in folders for place in (folder, folder / "tokenizer")]


def _given_tokenizer(name: StrPath) -> Place:
    folder = open_repo(name, None, LocalStore())
    if not _has_tokenizer(folder):
        raise ModelError(f"--tokenizer {name} holds no tokenizer files. Pass the folder of a saved tokenizer.")
    return folder


def tokenizer_files(skeleton: Skeleton, given: StrPath | None, *, from_base: bool = True) -> dict[str, bytes]:
    if not skeleton.architecture.reads_text:
        return {}
    base, checkpoint, notes = skeleton.base.folder, skeleton.checkpoint, skeleton.notes
    source = next(filter(_has_tokenizer, _own_folders(checkpoint)), None) if given is None else _given_tokenizer(given)
    if source is None:
        if skeleton.is_resized:
            notes.add(
                "warning",
                "the embeddings were resized, but the only tokenizer is the base's. If tokens were added, pass "
                "--tokenizer with the one that was trained with",
            )
        if from_base and not _has_tokenizer(base):
            notes.add("note", "no tokenizer was found, in the checkpoint or the base; --tokenizer adds one")
        return _take(base, _TOKENIZER) | _take(base, _TEMPLATES) if from_base else {}
    files = _take(source, _TOKENIZER, trusted=given is not None) | _take(source, _TEMPLATES, trusted=given is not None)
    if not any(map(_TEMPLATES.fullmatch, files)):
        files |= _inherited_templates(files, base)
    rows = skeleton.architecture.vocabulary
    needed = 1 + max(_added_tokens(files).values(), default=-1)
    if rows and needed > rows and needed > 1 + max(_added_tokens(_take(base, _TOKENIZER)).values(), default=-1):
        notes.add(
            "warning",
            f"the tokenizer has {needed} tokens, but the embeddings have {rows} rows. If they were resized for "
            "training, the new rows were frozen and not saved",
        )
    return files


def _inherited_templates(files: dict[str, bytes], base: Place) -> dict[str, bytes]:
    """The base's template files, unless they would hide a template that the trained tokenizer changed."""
    own = _document(files, "tokenizer_config.json").get("chat_template")
    inline = _document(_take(base, re.compile(r"tokenizer_config\.json")), "tokenizer_config.json").get("chat_template")
    return _take(base, _TEMPLATES) if own in (None, inline) else {}


def _document(files: dict[str, bytes], name: str) -> dict[str, Any]:
    try:
        document = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise ModelError(
            f"The tokenizer's {name} is not JSON ({error}). Copy it again, or pass --tokenizer."
        ) from error
    return document if isinstance(document, dict) else {}


def _added_tokens(files: dict[str, bytes]) -> dict[str, int]:
    listed = _document(files, "tokenizer_config.json").get("added_tokens_decoder", {})
    tokens = {token["content"]: int(number) for number, token in listed.items()}
    tokens = tokens or {
        token["content"]: token["id"] for token in _document(files, "tokenizer.json").get("added_tokens", [])
    }
    return _document(files, "added_tokens.json") | tokens


def _eos_id(files: dict[str, bytes]) -> int | None:
    names = ("tokenizer_config.json", "special_tokens_map.json")
    token = next(filter(None, (_document(files, name).get("eos_token") for name in names)), None)
    token = token.get("content") if isinstance(token, dict) else token
    if not isinstance(token, str):
        return None
    if (number := _added_tokens(files).get(token)) is not None:
        return number
    vocabulary = _document(files, "tokenizer.json").get("model", {}).get("vocab") or _document(files, "vocab.json")
    return vocabulary.get(token) if isinstance(vocabulary, dict) else None


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list) else [tokens]


def generation_config(skeleton: Skeleton, eos: int | None) -> dict[str, Any]:
    place = skeleton.base.folder / "generation_config.json"
    document = read_json(place) if place.is_file() else {}
    own = skeleton.checkpoint.records.json("generation_config.json")
    text = skeleton.architecture.text_settings
    stops = _as_list(document.get("eos_token_id", getattr(text, "eos_token_id", None)))
    added = [
        token for token in dict.fromkeys([*_as_list(eos), *_as_list(own.get("eos_token_id"))]) if token not in stops
    ]
    if not own.get("_from_model_config"):
        document |= {
            key: value for key, value in own.items() if key not in ("eos_token_id", "transformers_version", "use_cache")
        }
    if added and not document:
        document = {key: value for key in _TOKEN_FIELDS if (value := getattr(text, key, None)) is not None}
    if added:
        skeleton.notes.add("correction", f"stop tokens {stops} -> {added + stops} (the eos that was trained with)")
    if document and (added or ("eos_token_id" not in document and own)):
        document["eos_token_id"] = added + stops
    return document


def model_files(skeleton: Skeleton, tokenizer: StrPath | None, dtype: torch.dtype | None) -> dict[str, bytes]:
    """All the files beside a whole model's weights, which are mostly of `dtype`."""
    architecture, base, checkpoint = skeleton.architecture, skeleton.base.folder, skeleton.checkpoint
    if architecture.library is None:
        return {}
    files = _take(base, _LEGAL) | _take(base, _PROCESSOR)
    for folder in reversed(_own_folders(checkpoint)):
        files |= _take(folder, _PROCESSOR, trusted=False)
    if tokenizer is not None:
        files |= _take(_given_tokenizer(tokenizer), _PROCESSOR)
    if architecture.backbone is None and not any(name.endswith("_Dense") for name in base.folders()):
        files |= _take(base, _SENTENCE_TRANSFORMERS)
    files |= tokenizer_files(skeleton, tokenizer)
    configs = [architecture.config, *(_document(files, name) for name in files if name.endswith("_config.json"))]
    if any("auto_map" in config for config in configs):
        files |= _take(base, re.compile(r"[^/]*\.py"))
    if architecture.generates and (generation := generation_config(skeleton, _eos_id(files))):
        files["generation_config.json"] = json_bytes(generation)
    return files | {name: json_bytes(document) for name, document in architecture.config_files(dtype).items()}
