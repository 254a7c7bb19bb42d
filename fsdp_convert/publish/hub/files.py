"""What a push uploads: the recorded files, without the local paths in them."""

import json
import re
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from zlib_ng.zlib_ng import crc32

from fsdp_convert.publish.hub.card import CARD
from fsdp_convert.publish.record import RECORD, Record, file_entry
from fsdp_convert.storage.store import Place

_PATH_KEY = re.compile(r"(name_or_path|_file|_path|_dir)$")


def uploads(folder: Place, record: Record, *, with_card: bool) -> dict[str, Place | bytes]:
    """What to upload under each name, with a record whose checksums are of those bytes."""
    files = {name: entry for name, entry in record.files.items() if with_card or name != CARD}
    contents: dict[str, Place | bytes] = {name: folder / name for name in files}
    for name in files:
        if name.endswith(".json"):
            contents[name] = data = _without_local_paths((folder / name).read(), (record.base or {}).get("id"))
            files[name] = file_entry(len(data), crc32(data))
    notes = record.notes
    if record.guessed_lora_alpha is not None:
        notes = [*notes, {"kind": "correction", "text": "The guessed lora_alpha was corrected before the push."}]
    return contents | {RECORD: replace(record, files=files, notes=notes, guessed_lora_alpha=None).to_bytes()}


def _without_local_paths(data: bytes, base_id: str | None) -> bytes:
    changed = False

    def clean(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal changed
        for key, value in list(fields.items()):
            if isinstance(value, str) and _PATH_KEY.search(key) and _is_local(value):
                changed = True
                # A folder's bare name could be someone else's repo, and loaders find their own files.
                if key == "base_model_name_or_path":
                    fields[key] = base_id
                else:
                    del fields[key]
        return fields

    try:
        document = json.loads(data, object_hook=clean)
    except ValueError:
        return data
    return (json.dumps(document, indent=2) + "\n").encode() if changed else data


def _is_local(path: str) -> bool:
    return path.startswith(("/", "~", "file://")) or PureWindowsPath(path).is_absolute()
