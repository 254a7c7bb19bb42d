"""The one table of what a file or folder is, as far as its name tells."""

import posixpath
import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from fsdp_convert.checkpoint.trainers import TRAINERS


class FileKind(Enum):
    WEIGHTS = auto()  # safetensors, or a torch file under a name that libraries give to a model
    SHARD = auto()  # one rank's part of a state dict
    INDEX = auto()  # says which tensors lie in which files
    TORCH_FILE = auto()  # under a script's own name, so only its contents tell what it holds
    FOREIGN_WEIGHTS = auto()  # in another framework's format
    CONFIG = auto()  # of a model, of its generation, or of how it is quantised
    OTHER_CONFIG = auto()  # of an adapter, a pipeline or another format
    VOCABULARY = auto()
    VOCABULARY_AID = auto()  # such as merges, which are of no use without their vocabulary
    TOKENIZER_SETTINGS = auto()
    TEMPLATE = auto()
    PROCESSOR = auto()
    CODE = auto()
    LICENCE = auto()
    DESCRIPTION = auto()  # the model card, and this tool's conversion.json
    TRAINING_STATE = auto()  # of an optimizer, a scheduler, a data loader or a random generator
    LOG = auto()
    MARKER = auto()  # says whether a save has finished, or what wrote it
    HIDDEN = auto()
    UNRELATED = auto()  # documents, data, scripts and keys, which no loader reads
    UNKNOWN = auto()


TOKENIZER_KINDS = (FileKind.VOCABULARY, FileKind.VOCABULARY_AID, FileKind.TOKENIZER_SETTINGS, FileKind.TEMPLATE)

MANIFEST = "conversion.json"
# No loader takes a folder without one of these, so they leave a folder first and arrive in it last.
ENTRY_POINTS = ("adapter_config.json", "config.json", "modules.json", "model_index.json", MANIFEST)
LOADED_FOLDERS = ("additional_chat_templates", "custom_generate")  # the only subfolders that transformers reads

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")
# What `from_pretrained` reads: a whole file, a numbered part or their index. The variant, such as `.fp16`, comes before
# the number in transformers' names, and after it in older ones of diffusers.
PRETRAINED_FILE = re.compile(
    rf"(?P<stem>{'|'.join(MODEL_STEMS + ADAPTER_STEMS)})(?:-\d+-of-\d+)?(?P<variant>\.\w+)?(?:-\d+-of-\d+)?"
    r"\.(?P<suffix>safetensors|bin)(?P<index>\.index(?:\.\w+)?\.json)?"
)

# One rank's part of a state dict, be it a model's or an optimizer's.
SHARD_FILE = re.compile(r".*\.distcp|shard-\d+-model-.*|.*rank[-_]?\d+\.(bin|pt|pth)")
MODEL_FOLDER = re.compile(r"pytorch_model(?:_fsdp)?_(\d+)")  # accelerate's shards, with the index of the model
OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_\d+)?")
MAIN_MODELS = tuple(name for trainer in TRAINERS for name in trainer.models)
COPIES = frozenset(name for trainer in TRAINERS for name in trainer.copies)
SIDE_FOLDERS = (*(name for trainer in TRAINERS for name in trainer.side_folders), "tokenizer", "processor")

_STATE = re.compile(
    r"((train|val|eval|lr|step|grad|data)[-_]?)?"
    r"(optim(izer)?|scheduler|scaler|sampler|rng|(data_?)?loader)s?([-_.\d].*)?|"
    + "|".join(pattern for trainer in TRAINERS for pattern in trainer.state)
)
_MARKERS = (name for trainer in TRAINERS for name in (trainer.unfinished_marker, trainer.done_marker, trainer.tracker))
_DERIVED = "ema|swa|avg|average[sd]?|shadow|ref|reference|teacher|target|old"
_DERIVED_COPY = re.compile(rf"(?<![a-z])({_DERIVED})(?![a-z])", re.IGNORECASE)
_SECONDARY = re.compile(rf"(?<![a-z])({_DERIVED}|critic|reward|value)(?![a-z])", re.IGNORECASE)
_ARCHIVE = re.compile(r".*\.(tar|tgz|tbz2|txz|zip|gz|bz2|xz|zst|lz4|7z|rar)")
_SCRATCH = re.compile(r"\.?(hf-|tmp[-_]).*|resume|.*[-_.](tmp|temp|partial|incomplete)")

# The first pattern that matches a whole name decides.
_TABLE = (
    (FileKind.VOCABULARY, r"(tokenizer|tekken)\.json|(tokenizer|spiece|spm\w*|sentencepiece.*)\.model(\.v\d+)?"),
    (FileKind.VOCABULARY, r".*\.(spm|tiktoken|tokenizer)|tiktoken\.model|dict\.txt"),
    (FileKind.VOCABULARY, r"((entity|source|target)_)?vocab(-\w+)?\.(json|txt)"),
    (FileKind.VOCABULARY_AID, r"merges\.txt|bpe\.codes|(normalizer|byte_maps|emoji|word_(shape|pronunciation))\.json"),
    (FileKind.TOKENIZER_SETTINGS, r"(tokenizer_config|special_tokens_map|added_tokens)\.json"),
    (FileKind.TEMPLATE, r"chat_template\.(jinja|json)"),
    (FileKind.PROCESSOR, r"(\w*processor|audio_tokenizer)_config\.json"),
    (FileKind.LICENCE, r"(?i:(\w+[_-])?(LICEN[CS]E|NOTICE|USE_POLICY|COPYING)[\w.-]*)"),
    (FileKind.MARKER, r"zero_to_(fp32|torch)\.py"),  # DeepSpeed copies these beside every save
    (FileKind.CODE, r".*\.py"),
    (FileKind.CONFIG, r"((generation|quant|quantize|hf_quant|sentence_[\w-]+)_)?config\.json"),
    (FileKind.CONFIG, r"(modules|config_sentence_transformers)\.json"),
    (FileKind.OTHER_CONFIG, r"(adapter_config|model_index|params)\.json|base_model\.txt"),
    (FileKind.DESCRIPTION, rf"README\.md|{re.escape(MANIFEST)}"),
    (FileKind.MARKER, "|".join(re.escape(name) for name in _MARKERS if name)),
    (FileKind.TRAINING_STATE, _STATE.pattern),
    (FileKind.INDEX, r"\.metadata|metadata\.pkl|.*\.index\..*json"),
    (FileKind.HIDDEN, r"\..*|__pycache__"),
    (FileKind.SHARD, SHARD_FILE.pattern),
    (FileKind.SHARD, r".*mp_rank_\d+_(model|optim)_states\.pt"),
    (FileKind.WEIGHTS, r".*\.(safetensors|ckpt)|(\w*model|consolidated|checkpoint|weights|adapter)\b.*\.(bin|pt|pth)"),
    (FileKind.WEIGHTS, r"pytorch_model_fsdp(_\d+)?\.bin"),
    (FileKind.FOREIGN_WEIGHTS, r".*\.(gguf|ggml|onnx\w*|onnx\.data|h5|keras|msgpack|ot|tflite|nemo|mlmodel)"),
    (FileKind.FOREIGN_WEIGHTS, r"(\w*model|consolidated|checkpoint|weights|adapter)\b.*\.(npz|xml)|openvino_.*"),
    (FileKind.LOG, r"events\.out\..*|.*\.(log|out)|.*results\.json|(trainer_log|logging)\.jsonl"),
    (FileKind.UNRELATED, r"(train(ing|er)?_|eval_|optim|witness).*"),
    (FileKind.UNRELATED, r".*\.(jsonl|csv|parquet|arrow|chk|env|pem|key)"),
    (FileKind.UNRELATED, r"(?i:.*\.(md|rst|pdf|html|ipynb|sh|png|jpe?g|gif|svg|webp|mp4|zip|tar|gz))"),
    (FileKind.TORCH_FILE, r".*\.(bin|pt|pth)"),
)
_PATTERNS = [(kind, re.compile(pattern, re.DOTALL)) for kind, pattern in _TABLE]


@lru_cache(maxsize=1 << 12)  # a run's steps all have the same names in them
def file_kind(path: str) -> FileKind:
    """The kind of a file, by its name or by its path within a step or a model's folder."""
    *folders, name = path.split("/")
    if any(map(is_state, folders)):
        return FileKind.TRAINING_STATE
    if folders[-1:] == ["additional_chat_templates"] and name.endswith(".jinja"):
        return FileKind.TEMPLATE
    return next((kind for kind, pattern in _PATTERNS if pattern.fullmatch(name)), FileKind.UNKNOWN)


def is_state(name: str) -> bool:
    """Whether a file or folder holds an optimizer's, a data loader's or other training state, and so no model."""
    return bool(_STATE.fullmatch(name))


def may_hold_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not is_state(name)


def is_secondary(name: str) -> bool:
    """Whether a model is named as one that serves training or follows it, such as a critic or a moving average."""
    return bool(_SECONDARY.search(name))


def is_derived_copy(name: str) -> bool:
    """Whether a model is named as a secondary one that no optimizer trains, such as a moving average."""
    return bool(_DERIVED_COPY.search(name))


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name)) and not name.endswith(WEIGHT_SUFFIXES)


def is_scratch(name: str) -> bool:
    """Whether a folder is one of this tool's outputs, or a save that its trainer has not yet renamed into place."""
    return bool(_SCRATCH.fullmatch(name))


def stem(name: str) -> str:
    return name.partition(".")[0]


def is_trainers_name(name: str) -> bool:
    """Whether trainers use this name for a folder within a step."""
    is_listed = stem(name) in MAIN_MODELS or name in COPIES or name in SIDE_FOLDERS
    return is_listed or is_state(name) or is_secondary(name) or bool(MODEL_FOLDER.fullmatch(name))


def read_by_loaders(paths: Iterable[str], model: Collection[str]) -> list[str]:
    """Those of `paths` that a loader would read if they lay among the files `model`, in its folders."""
    folders = {"", *map(posixpath.dirname, model)}

    def is_read(path: str) -> bool:
        folder, name = posixpath.split(path)
        if folder in LOADED_FOLDERS:
            return file_kind(path) is FileKind.TEMPLATE or path == "custom_generate/generate.py"
        is_settings = name in ENTRY_POINTS or file_kind(name) in (*TOKENIZER_KINDS, FileKind.CONFIG, FileKind.PROCESSOR)
        is_weights = re.fullmatch(r".+\.safetensors(\.index.*\.json)?|(tf|flax)_model\b.*", name)  # vLLM reads any
        return folder in folders and bool(is_settings or is_weights or PRETRAINED_FILE.fullmatch(name))

    return sorted(filter(is_read, paths))


def in_arrival_order(paths: Collection[str]) -> list[list[str]]:
    """Batches of files, in an order in which a folder is no model until all of it is there."""
    last = [name for name in ENTRY_POINTS if name in paths]
    inner = [path for path in paths if path not in last and posixpath.basename(path) in ENTRY_POINTS]
    return [sorted(set(paths) - {*inner, *last}), inner, *([name] for name in last)]


# The names of steps.

_DATE = re.compile(
    r"(?<!\d)(?:(?P<year>20\d\d)(?P<gap>[-_.]?)(?P<month>0[1-9]|1[0-2])(?P=gap)(?P<day>[0-3]\d)"
    r"|(?P<first>[0-3]?\d)[-_.](?P<second>[0-3]?\d)[-_.](?P<last_year>20\d\d))"
    r"(?:[-_T ]+(?P<clock>[0-2]\d[-_:.h]?[0-5]\d(?:[-_:.m]?[0-5]\d(?:\.\d+)?)?))?(?!\d)"
)
_STEP = re.compile(r"(?:steps?|checkpoint|ckpt|(?<![a-z])(?:iter|ba))[-_=]?(\d+(?:\.\d+(?=k))?)(k\b)?(?![\dbm])")
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d+(?:\.\d+)?)")
# Runs and models have dates and epochs in their names too, so these count only at the start of a name.
_WORDS = r"(?:(?:checkpoint|ckpt|model|snapshot|state|save)[-_]?)*"
_BEGINS = re.compile(rf"{_WORDS}(?:{_EPOCH.pattern}|@)")


class Position(NamedTuple):
    """How far training had come, as a checkpoint's name tells it: a step, an epoch, a date, or several of these."""

    step: int | None = None
    epoch: float | None = None
    # The date as (year, month, day, time of day). A date that ends in its year has two readings.
    dates: tuple[tuple[int, int, int, str], ...] = ()

    @property
    def number(self) -> int | None:
        """What --step calls it."""
        is_whole_epoch = self.step is None and self.epoch is not None and self.epoch.is_integer()
        return int(self.epoch or 0) if is_whole_epoch else self.step

    @property
    def unit(self) -> int:
        """2 for steps, 1 for epochs and 0 for dates. Names in different units cannot be compared."""
        return 2 if self.step is not None else int(self.epoch is not None)


def _readings(date: re.Match[str]) -> tuple[tuple[int, int, int, str], ...]:
    clock = re.sub(r"\D", "", date["clock"] or "")
    if date["year"]:
        return ((int(date["year"]), int(date["month"]), int(date["day"]), clock),)
    year, first, second = int(date["last_year"]), int(date["first"]), int(date["second"])
    return tuple((year, month, day, clock) for month, day in ((first, second), (second, first)) if month <= 12)


@lru_cache(maxsize=1 << 14)  # `watch` sorts all of a run's names at every look
def position_of(name: str) -> Position | None:
    """None if the name is not that of one of a run's checkpoints."""
    if name.startswith(".") or is_scratch(name):
        return None
    for trainer in TRAINERS:
        if (match := re.fullmatch(trainer.step_name, name)) and (fields := match.groupdict()):
            step, epoch = fields.get("step"), fields.get("epoch")
            return Position(int(step) if step else None, float(epoch) if epoch else None)
    if name.isdecimal():
        return Position(int(name))
    date = _DATE.search(name)
    rest = _DATE.sub("@", name).lower()  # so that a year is not taken for a step
    steps, epochs = _STEP.findall(rest), _EPOCH.findall(rest)
    if not steps and not _BEGINS.match(rest):
        return None
    step = int(Decimal(steps[-1][0]) * (1000 if steps[-1][1] else 1)) if steps else None
    return Position(step, float(epochs[-1]) if epochs else None, _readings(date) if date else ())
