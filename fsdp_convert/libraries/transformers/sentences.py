"""sentence-transformers: a transformers model, and the pipeline of modules that run after it.

Its folders are plain JSON and safetensors, so the library itself is never imported.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import ModelError
from fsdp_convert.formats.damage import inside, parsing, read_index, read_json
from fsdp_convert.libraries.architecture import Json, ModuleChain
from fsdp_convert.libraries.transformers import candidates
from fsdp_convert.libraries.transformers.architecture import TransformersModel
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_IN_TRANSFORMER = re.compile(r"(.*?\.)??0\.(?P<holder>(auto_)?model)\.(base_model\.model\.)?(?P<name>.+)")


@dataclass(frozen=True)
class SentenceModel(TransformersModel):
    library = "sentence-transformers"

    @property
    def _files(self) -> dict[str, Any]:
        return self.chain.files if self.chain else {}

    def config_files(self, dtype: torch.dtype | None) -> dict[str, Json]:
        return super().config_files(dtype) | self._files

    def loading_lines(self, source: str, more: str = "", dtype: torch.dtype | None = None) -> list[str]:
        kind = str(self._files.get(_SETTINGS, {}).get("model_type", ""))
        loader = kind if kind.isidentifier() else "SentenceTransformer"
        trust = ", trust_remote_code=True" if self.auto_map else ""
        return [f"model = sentence_transformers.{loader}({source}{trust})"]


def offer(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[TransformersModel]:
    """transformers' candidates, with the pipeline around those that it could have been built on."""
    own = checkpoint.sidecars.find(_MODULES)
    listing = own or base.repo / _MODULES
    offered = candidates.offer(checkpoint, base, options, notes)
    if inner := _transformer_keys(checkpoint.tensors):
        offered = _absent_heads_last(offered, [match["name"] for match in inner])
    listed = ModuleChain(*_read_pipeline(listing), is_own=bool(own)) if listing.is_file() else None
    for found in offered:
        # A classifier that was trained from an embedding model has no use for its pooling.
        is_bare = "For" not in found.class_name
        chain = listed or (_default_chain(found, base, inner[0]["holder"]) if inner and is_bare else None)
        if chain and (own or is_bare or _is_head_of(chain.files, found, base)):
            same = {item.name: getattr(found, item.name) for item in fields(found)}
            found = replace(SentenceModel(**same), chain=chain, is_named=found.is_named or is_bare)
        yield found


def _transformer_keys(keys: Collection[str]) -> list[re.Match[str]]:
    """Those of a pipeline's first module, which holds nothing but its model. Empty if this is no pipeline."""
    found = list(filter(None, map(_IN_TRANSFORMER.fullmatch, keys)))
    modules = tuple({match.string[: match.start("holder")] for match in found})
    return found if len(keys) < 2 * len(found) == 2 * sum(key.startswith(modules) for key in keys) else []


def _absent_heads_last(offered: Iterator[TransformersModel], names: list[str]) -> Iterator[TransformersModel]:
    """The module calls its model `model`, so a bare decoder has the keys of a language model without its head."""
    later = []
    for found in offered:
        with suppress(ModelError):
            if found.backbone and not any(name.startswith(found.backbone) for name in names):
                later.append(found)
                continue
        yield found
    yield from later


def _default_chain(found: TransformersModel, base: Base, holder: str) -> ModuleChain:
    """The pooling that the library adds to a plain model: the mean, or the last token if the config names a causal LM.

    The output's config names the bare class, so only files can ask for the last token. Releases that call the model
    `auto_model` are taken to mean-pool every class.
    """
    if not (
        holder == "model" and str(base.named_class).endswith("ForCausalLM") and found.config.get("is_causal", True)
    ):
        return ModuleChain({}, {}, is_own=False, assumed="mean-pool")
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    pooling = {"word_embedding_dimension": found.text_settings.hidden_size, **modes}
    files: dict[str, Any] = {_MODULES: modules, "1_Pooling/config.json": pooling}
    if _has_chat_template(base.folder):  # the library puts texts into it, but with a modules.json only when told to
        call = {"method": "forward", "method_output_name": "last_hidden_state"}
        inputs = {"modality_config": {"text": call, "message": call}, "module_output_name": "token_embeddings"}
        files["sentence_bert_config.json"] = inputs
    return ModuleChain(files, {}, is_own=False, assumed="pool by the last token")


def _has_chat_template(folder: Place) -> bool:
    config = folder / "tokenizer_config.json"
    return (folder / "chat_template.jinja").is_file() or bool(
        config.is_file() and read_json(config).get("chat_template")
    )


def _is_head_of(files: dict[str, Any], found: TransformersModel, base: Base) -> bool:
    """Cross-encoders and sparse encoders keep their base's head. An embedding model drops it."""
    kind = files.get(_SETTINGS, {}).get("model_type", "SentenceTransformer")
    return bool(kind != "SentenceTransformer" and found.class_name == base.named_class)


def _read_pipeline(listing: Place) -> tuple[dict[str, Any], dict[str, str]]:
    """Its JSON files by their paths in the output, and the folder of each module after the transformer."""
    root = listing.parent
    with parsing(listing):
        first, *others = json.loads(read_index(listing))
        kind, home = first["type"].rpartition(".")[2], first["path"]
        modules = {str(module["name"]): str(module["path"]) for module in others}
    if kind in ("Router", "Asym"):
        raise ModelError(f"{listing} routes between several models, which is not supported. Use --raw.")
    folder = inside(root, home, listing) if home else root
    files: dict[str, Any] = {_MODULES: [first | {"path": ""}, *others]}  # the model goes at the output's top
    files |= {name: read_json(folder / name) for name in folder.files() if _is_transformer_config(name)}
    files |= {_SETTINGS: read_json(root / _SETTINGS)} if (root / _SETTINGS).is_file() else {}
    for path in modules.values():
        place = inside(root, path, listing)
        files |= {f"{path}/{name}": read_json(place / name) for name in place.files() if name.endswith(".json")}
    return files, modules


def _is_transformer_config(name: str) -> bool:
    """Early versions named it after the architecture, as in `sentence_roberta_config.json`."""
    return name.startswith("sentence_") and name.endswith("_config.json")
