"""The model card of a pushed output: its base, its licence and the lines that load it."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from fsdp_convert.publish.record import RECORD, Record, filled_in

CARD = "README.md"
_LICENCE_FIELDS = ("license", "license_name", "license_link")
_MODULES = ("diffusers", "glob", "peft", "safetensors.torch", "sentence_transformers", "torch", "transformers")
_RAW_USAGE = [
    "state_dict = {}",
    "for file in glob.glob({output} + '/*.safetensors'):",
    "    state_dict.update(safetensors.torch.load_file(file))",
]
_SUMMARY = re.compile(rb"^(A model|A PEFT adapter|Tensors) .* training checkpoint.* by fsdp-convert\.", re.MULTILINE)


def model_cards(record: Record, repo: str, branch: str | None = None) -> Iterator[str]:
    """The card, and then cards with plainer metadata, for a Hub that does not know the base's licence."""
    base, text = record.base or {}, _text(record, repo, branch)
    known = {"library_name": record.library, "base_model": base.get("id")}
    licence = {field: base.get(field) for field in _LICENCE_FIELDS}
    name = re.sub(r"[^a-z0-9.]+", "-", str(base.get("license_name") or base.get("license") or "").lower()).strip("-")
    choices: list[dict[str, Any]] = [known | licence]
    if name:
        choices.append(known | licence | {"license": "other", "license_name": name})
    for choice in [*choices, known]:
        metadata = {field: value for field, value in choice.items() if value} | {"tags": ["fsdp-convert"]}
        yield f"---\n{yaml.safe_dump(metadata, sort_keys=False, width=1 << 16)}---\n\n{text}"


def with_summary(card: bytes, record: Record) -> bytes:
    """A card that the user has edited, with the sentence in which an earlier push named its step brought up to date."""
    return _SUMMARY.sub(lambda _: _summary(record).encode(errors="replace"), card, count=1)


def _summary(record: Record) -> str:
    base, step = record.base or {}, record.source.get("step")
    what = {"model": "A model", "adapter": "A PEFT adapter"}.get(record.kind, "Tensors")
    if name := base.get("id") or base.get("name"):
        what += f" trained from {_code(name)},"
    if len(record.sources) > 1:
        how = f"averaged from {len(record.sources)} training checkpoints"
    else:
        how = "converted from a training checkpoint" + (f" at step {step:,}" if isinstance(step, int) else "")
    return f"{what} {how} by fsdp-convert."


def _text(record: Record, repo: str, branch: str | None) -> str:
    base = record.base or {}
    lines = [f"# {_code(repo)}", "", _summary(record)]
    if base.get("id") and base.get("revision"):
        lines.append(f"The base's revision is {_code(base['revision'])}.")
    if licence := base.get("license_name") or base.get("license"):
        lines.append(f"The base's licence is {_code(str(licence))}.")
    lines.append(f"`{RECORD}` records the conversion and the checksum of each file.")
    if usage := _RAW_USAGE if record.kind == "raw" else record.usage:
        lines += ["", "## Loading", "", "```python", *_loading_lines(usage, record, repo, branch), "```"]
    return "\n".join(lines) + "\n"


def _loading_lines(usage: list[str], record: Record, repo: str, branch: str | None) -> list[str]:
    """A model library takes a repo's id. A branch, and tensors that the example opens itself, need a download."""
    output, code = _literal(repo), "\n".join(usage)
    lines = [f"import {module}" for module in _MODULES if re.search(rf"(?<![\w.]){re.escape(module)}\.", code)]
    has_more_tensors = any("/" in name and name.endswith(".safetensors") for name in record.files)
    if branch or record.kind == "raw" or has_more_tensors:
        revision = f", revision={_literal(branch)}" if branch else ""
        lines += ["import huggingface_hub", f"folder = huggingface_hub.snapshot_download({_literal(repo)}{revision})"]
        output = "folder"
    return [*lines, *filled_in(usage, output, _base_literals(record.base or {}))]


def _base_literals(base: dict[str, Any], stand_in: str = "path/to/the/base") -> list[str]:
    """The name of the record's base and, if that is an adapter, of each base beneath it."""
    beneath = _base_literals(base["adapts"], f"{stand_in}/of/the/base") if base.get("adapts") else []
    return [_literal(base.get("id") or stand_in), *beneath]


def _literal(text: str) -> str:
    """A Python string on one line, so it can end neither the string nor the fenced block."""
    return json.dumps(text, ensure_ascii=False)


def _code(text: str) -> str:
    """A Markdown code span, inside which links and HTML are plain text."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
