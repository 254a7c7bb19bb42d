"""What the name of a file or folder says about its contents."""

import re

from fsdp_convert.checkpoint.trainers import TRAINERS

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
# The files that a library's from_pretrained reads as a model or an adapter: whole, in numbered parts, or their index.
WEIGHTS_FILE = re.compile(
    r"(?P<stem>model|pytorch_model|diffusion_pytorch_model|adapter_model|pytorch_lora_weights)(?P<variant>\.\w+)?"
    r"(?:-\d+-of-\d+)?\.(?:safetensors|bin)(?:\.index(?:\.\w+)?\.json)?"
)
MODEL_FOLDER = re.compile(r"pytorch_model(?:_fsdp)?_(\d+)")  # accelerate's shards, with the index of the model
OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_\d+)?")

MAIN_MODELS = tuple(name for trainer in TRAINERS for name in trainer.models)
COPIES = frozenset(name for trainer in TRAINERS for name in trainer.copies)
SIDE_FOLDERS = (*(name for trainer in TRAINERS for name in trainer.side_folders), "tokenizer", "processor")

_LAID_OUT = re.compile(
    r"(?:pytorch_model(?:_fsdp)?|model)(?:_(?P<index>\d+))?"
    r"(?:\.(?:bin|safetensors)|(?:_world_size_\d+)?_rank[-_]?\d+\.\w+)"
    rf"|shard-\d+-model-.*|{WEIGHTS_FILE.pattern}"
)
_STATE = re.compile(
    "|".join(
        [
            r"((train|val|eval|lr|step|grad|data)[-_]?)?"
            r"(optim(izer)?|scheduler|scaler|sampler|rng|(data_?)?loader)s?([-_.\d].*)?",
            *(pattern for trainer in TRAINERS for pattern in trainer.state),
        ]
    )
)
_SECONDARY = re.compile(r"(?<![a-z])(ema|swa|avg|ref|reference|teacher|critic|value)(?![a-z])", re.IGNORECASE)
_ARCHIVE = re.compile(r".*\.(tar|tgz|tbz2|txz|zip|gz|bz2|xz|zst|lz4|7z|rar)")
_SCRATCH = re.compile(r"\.?(hf-|tmp[-_]).*|resume|.*[-_.](tmp|temp|partial|incomplete)")


def stem(name: str) -> str:
    return name.partition(".")[0]


def is_state(name: str) -> bool:
    """Whether a file or folder holds an optimizer's, a data loader's or other training state, and so no model."""
    return bool(_STATE.fullmatch(name))


def is_weights(name: str) -> bool:
    """Whether a file can hold a model, as far as its name shows."""
    return name.endswith(WEIGHT_SUFFIXES) and not is_state(name)


def laid_out_index(name: str) -> str | None:
    """The index of the model that a file belongs to, if the file has a name that a known trainer gives."""
    match = _LAID_OUT.fullmatch(name)
    return (match["index"] or "0") if match and not match["variant"] else None


def is_secondary(name: str) -> bool:
    """Whether a model is named as one that serves training or follows it, such as a critic or a moving average."""
    return bool(_SECONDARY.search(name))


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name)) and not name.endswith(WEIGHT_SUFFIXES)


def is_scratch(name: str) -> bool:
    """Whether a folder is one of this tool's outputs, or a save that its trainer has not yet renamed into place."""
    return bool(_SCRATCH.fullmatch(name))
