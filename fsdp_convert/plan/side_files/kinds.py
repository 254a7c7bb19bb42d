"""What each file of a model's folder is, by one table of names, and how the files of a kind are read."""

import codecs
import json
import re
from enum import Enum, auto
from typing import Any

from fsdp_convert.checkpoint.base.quantisation import DECLARING_FILES
from fsdp_convert.errors import CheckpointError
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

Files = dict[str, bytes]  # by their paths in the output


class Kind(Enum):
    VOCABULARY = auto()
    VOCABULARY_AID = auto()  # such as merges, which are of no use without their vocabulary
    TOKENIZER_SETTINGS = auto()
    TEMPLATE = auto()
    PROCESSOR = auto()
    LICENCE = auto()
    CODE = auto()  # copied only if a config refers to code
    REPLACED = auto()  # the output has its own, or it describes only the base; not worth a mention
    STALE = auto()  # never copied, and named as left out
    OTHER = auto()  # copied from the base if it is small, since a loader may need it


# The first pattern that matches a whole path decides. A folder's path ends in a slash.
_RULES = (
    (Kind.VOCABULARY, r"(tokenizer|tekken)\.json|(tokenizer|spiece|spm\w*|sentencepiece(\.bpe)?)\.model(\.v\d+)?"),
    (Kind.VOCABULARY, r"[^/]*\.(spm|tiktoken|tokenizer)|tiktoken\.model|([^/]*_)?vocab(-\w+)?\.(json|txt)|dict\.txt"),
    (Kind.VOCABULARY_AID, r"merges\.txt|bpe\.codes|(normalizer|byte_maps|emoji|word_(shape|pronunciation))\.json"),
    (Kind.TOKENIZER_SETTINGS, r"(tokenizer_config|special_tokens_map|added_tokens)\.json"),
    (Kind.TEMPLATE, r"chat_template\.(jinja|json)|additional_chat_templates/.*\.jinja"),
    (Kind.PROCESSOR, r"(\w*processor|audio_tokenizer)_config\.json"),
    (Kind.LICENCE, r"(?i:(\w+[_-])?(LICEN[CS]E|NOTICE|USE_POLICY|COPYING)[\w.-]*)"),
    (Kind.OTHER, r"custom_generate/[^/]+\.(py|txt)"),
    (Kind.CODE, r"[^/]*\.py"),
    (Kind.REPLACED, r"\..*|__pycache__/|README\.md|(config|generation_config|conversion)\.json"),
    (Kind.REPLACED, "|".join(map(re.escape, DECLARING_FILES))),
    # sentence-transformers' files come from the architecture, if that is what was trained.
    (Kind.REPLACED, r"(modules|sentence_\w+_config|config_sentence_transformers)\.json|\d+_\w+/"),
    # The untrained weights in other formats and variants, with their configs.
    (Kind.STALE, r".*\.(safetensors|gguf|ggml|onnx\w*|onnx\.data|h5|keras|msgpack|ot|tflite|nemo|ckpt|distcp|mlmodel)"),
    (Kind.STALE, r"(\w*model|consolidated|checkpoint|weights|adapter)\b.*\.(bin|pt|pth|npz|xml)|.*\.index\..*json"),
    (Kind.STALE, r"openvino_.*|(params|adapter_config|model_index)\.json|base_model\.txt"),
    # The records of the run that made the base.
    (Kind.STALE, r"(optim|(lr_)?scheduler|scaler|rng_|random_states|train(ing|er)?_|eval_|events\.out|witness).*"),
    (Kind.STALE, r".*results\.json|latest|.*\.(log|out|jsonl|csv|parquet|arrow|chk|env|pem|key)"),
    # Documents, examples and scripts, and all other folders.
    (Kind.STALE, r"(?i:.*\.(md|rst|pdf|html|ipynb|sh|png|jpe?g|gif|svg|webp|mp4|zip|tar|gz))|.*/.*"),
)
_PATTERNS = [(kind, re.compile(pattern, re.DOTALL)) for kind, pattern in _RULES]
_LOADED_FOLDERS = ("additional_chat_templates", "custom_generate")
_LFS_POINTER = b"version https://git-lfs"


def json_bytes(document: Any) -> bytes:
    """A path that is not UTF-8 is written with JSON's escapes, which Python reads back as the same path."""
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def kind_of(path: str) -> Kind:
    return next((kind for kind, pattern in _PATTERNS if pattern.fullmatch(path)), Kind.OTHER)


def listed(folder: Place, *kinds: Kind) -> list[str]:
    """The paths of these kinds in a folder. Only the subfolders that transformers reads are entered."""
    paths = folder.files()
    for name in folder.folders():
        paths += [f"{name}/{file}" for file in (folder / name).files()] if name in _LOADED_FOLDERS else [f"{name}/"]
    return [path for path in paths if kind_of(path) in kinds]


def read_files(folder: Place, paths: list[str], notes: Notes) -> Files:
    """A Git LFS pointer counts as an absent file. JSON loses its BOM, which transformers does not read."""
    files = {}
    for path in paths:
        data = (folder / path).read()
        if data.startswith(_LFS_POINTER):
            notes.add(
                "warning",
                "lfs-pointer",
                f"{folder / path} is a Git LFS pointer, and is left out. `git lfs pull` fetches it",
            )
        else:
            files[path] = data.removeprefix(codecs.BOM_UTF8) if path.endswith(".json") else data
    return files


def read_from_run(folder: Place, paths: list[str], checkpoint: Place, notes: Notes) -> Files:
    """Read files that came with a checkpoint, whose links must not bring a private file into the output."""
    roots = [root.resolve().parent for root in (folder.local, checkpoint.local) if root]
    for path in paths:
        target = local.resolve() if (local := (folder / path).local) else None
        is_cached = target and "blobs" in target.parts[-3:-1]  # the Hub's cache links to blobs/hash or blobs/xx/hash
        if target and roots and not is_cached and not any(map(target.is_relative_to, roots)):
            raise CheckpointError(
                f"{folder / path} is a link to a file outside the run's folder, which is not copied from a checkpoint "
                "unasked. If it is meant, pass its folder as --tokenizer."
            )
    return read_files(folder, paths, notes)
