"""The model card of a pushed output: its base, its licence and the lines that load it."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from safetensors import safe_open

from fsdp_convert.publish.record import RECORD, Record

CARD = "README.md"
_LICENCE_FIELDS = ("license", "license_name", "license_link")
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings|shared)(\.base_layer)?\.weight$")
_CLASSIFIER = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


def model_card(folder: Path, record: Record, repo: str, branch: str | None = None) -> str:
    base = record.base or {}
    header = yaml.safe_dump(_metadata(record), sort_keys=False, width=1 << 16)
    what = {"model": "A model", "adapter": "A PEFT adapter"}.get(record.kind, "Tensors")
    if name := base.get("id") or base.get("name"):
        what += f" trained from {_code(name)},"
    step = record.source.get("step")
    when = f" at step {step:,}" if isinstance(step, int) else ""
    write_example = {"model": _model_example, "adapter": _adapter_example}.get(record.kind, _raw_example)
    example = "\n".join(write_example(folder, record, _location(repo, branch)))
    return (
        f"---\n{header}---\n\n# {_code(repo)}\n\n"
        f"{what} converted from a training checkpoint{when} by fsdp-convert.\n"
        f"`{RECORD}` records the conversion and the checksum of each file.\n\n"
        f"## Loading\n\n```python\n{example}\n```\n"
    )


def _metadata(record: Record) -> dict[str, Any]:
    base = record.base or {}
    metadata: dict[str, Any] = {}
    if library := {"model": "transformers", "adapter": "peft"}.get(record.kind):
        metadata["library_name"] = library
    if base.get("id"):
        metadata["base_model"] = base["id"]
    metadata |= {field: base[field] for field in _LICENCE_FIELDS if base.get(field)}
    return metadata | {"tags": ["fsdp-convert"]}


def _model_example(folder: Path, record: Record, location: str) -> list[str]:
    auto_map = _config(folder).get("auto_map") or {}
    remote = [auto for auto, target in auto_map.items() if str(target).endswith(f".{record.model_class}")]
    loaders = {"model": _class_name(remote[0] if remote else record.model_class)}
    if {"preprocessor_config.json", "processor_config.json"} & record.files.keys():
        loaders["processor"] = "AutoProcessor"
    elif {"tokenizer_config.json", "tokenizer.json"} & record.files.keys():
        loaders["tokenizer"] = "AutoTokenizer"
    arguments = location + (", trust_remote_code=True" if remote else "")
    return [
        f"from transformers import {', '.join(sorted(loaders.values()))}",
        "",
        *(f"{variable} = {loader}.from_pretrained({arguments})" for variable, loader in loaders.items()),
    ]


def _adapter_example(folder: Path, record: Record, location: str) -> list[str]:
    base = record.base or {}
    loader = _class_name(record.model_class)
    arguments = _location(base["id"], base.get("revision")) if base.get("id") else '"path/to/the/base"'
    if record.options.get("trust_remote_code"):
        loader = "AutoModelForCausalLM" if loader.endswith("ForCausalLM") else "AutoModel"
        arguments += ", trust_remote_code=True"
    # PEFT loads saved heads and embeddings only into a base that already has their sizes.
    if loader.endswith("Classification") and (labels := _saved_rows(folder, _CLASSIFIER)):
        arguments += f", num_labels={labels}"
    tokens = _saved_rows(folder, _EMBEDDING)
    return [
        "from peft import PeftModel",
        f"from transformers import {loader}",
        "",
        f"base = {loader}.from_pretrained({arguments})",
        *([f"base.resize_token_embeddings({tokens})"] if tokens else []),
        f"model = PeftModel.from_pretrained(base, {location})",
    ]


def _raw_example(folder: Path, record: Record, location: str) -> list[str]:
    return [
        "from pathlib import Path",
        "",
        "from huggingface_hub import snapshot_download",
        "from safetensors.torch import load_file",
        "",
        "state_dict = {}",
        f'for file in Path(snapshot_download({location})).glob("*.safetensors"):',
        "    state_dict.update(load_file(file))",
    ]


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _saved_rows(folder: Path, pattern: re.Pattern[str]) -> int | None:
    path = folder / "adapter_model.safetensors"
    if not path.is_file():
        return None
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return next((int(file.get_slice(name).get_shape()[0]) for name in names if pattern.search(name)), None)


def _class_name(name: str | None) -> str:
    return name if name and name.isidentifier() else "AutoModel"


def _location(repo: str, revision: str | None) -> str:
    return _literal(repo) + (f", revision={_literal(revision)}" if revision else "")


def _literal(text: str) -> str:
    """A Python string on one line, so it can end neither the string nor the fenced block."""
    return json.dumps(text, ensure_ascii=False)


def _code(text: str) -> str:
    """A Markdown code span, inside which links and HTML are plain text."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
