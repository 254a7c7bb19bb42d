"""Which files of a folder a loader reads as part of the model, and so which must not outlive the model."""

import posixpath
import re
from collections.abc import Collection, Iterable

from fsdp_convert.publish.record import RECORD

# No loader takes a folder without one of these, so they leave a folder first and arrive in it last.
ENTRY_POINTS = ("adapter_config.json", "config.json", "modules.json", "model_index.json", RECORD)

WEIGHTS = re.compile(
    r".+\.safetensors(\.index(\.\w+)?\.json)?"  # vLLM reads every such file
    r"|((diffusion_)?pytorch|adapter|tf|flax)_model([-.].+)?\.(bin|h5|msgpack)(\.index(\.\w+)?\.json)?"
)
_SETTINGS = re.compile(
    r"(generation|tokenizer|(video_)?preprocessor|processor|audio_tokenizer|sentence_[\w-]+|quantize|hf_quant)_config\.json"
    r"|(config_sentence_transformers|special_tokens_map|added_tokens|tokenizer|tekken|vocab|normalizer)\.json"
    r"|chat_template\.(jinja|json)|(vocab|merges)\.txt|tokenizer\.model(\.v\d+)?|(spiece|sentencepiece.*|spm)\.model"
)
_IN_SUBFOLDERS = re.compile(r"additional_chat_templates/[^/]+\.jinja|custom_generate/generate\.py")


def read_by_loaders(names: Iterable[str], model: Collection[str]) -> list[str]:
    """Those of `names` that a loader would read if they lay among the files `model`, in its folders."""
    folders = {"", *map(posixpath.dirname, model)}

    def is_read(path: str) -> bool:
        folder, name = posixpath.split(path)
        if folder in folders and (name in ENTRY_POINTS or WEIGHTS.fullmatch(name) or _SETTINGS.fullmatch(name)):
            return True
        return bool(_IN_SUBFOLDERS.fullmatch(path))

    return sorted(filter(is_read, names))


def in_arrival_order(names: Collection[str]) -> list[list[str]]:
    """Batches of files, in an order in which a folder is no model until all of it is there."""
    last = [name for name in ENTRY_POINTS if name in names]
    inner = [name for name in names if name not in last and posixpath.basename(name) in ENTRY_POINTS]
    return [sorted(set(names) - {*inner, *last}), inner, *([name] for name in last)]
