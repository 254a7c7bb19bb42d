"""A sentence-transformers model that was saved as one folder for each of its modules."""

import json
from contextlib import suppress
from dataclasses import replace

from fsdp_convert.checkpoint.formats.contents import Contents, digest_of
from fsdp_convert.checkpoint.formats.damage import inside, parsing
from fsdp_convert.checkpoint.layouts.folder import find_layouts
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place


def module_folders(folder: Place) -> dict[str, Place]:
    """The folders of the modules that have weights, each under the prefix that its tensors have in memory."""
    if not (listing := folder / "modules.json").is_file():
        return {}
    folders = {}
    with suppress(CheckpointError), parsing(listing):  # shards that hold every module do not need the list
        for module in json.loads(listing.read()):
            place = inside(folder, module["path"], listing) if module["path"] else folder
            wrapped = "model." if module["type"].endswith(".Transformer") else ""
            if find_layouts(place):
                folders[f"{module['name']}.{wrapped}"] = place
    return folders


def read_modules(folders: dict[str, Place]) -> Contents:
    parts = {prefix: find_layouts(folder)[0].read() for prefix, folder in folders.items()}
    return replace(
        next(iter(parts.values())),
        digest=digest_of(part.digest for part in parts.values()),
        tensors={prefix + key: tensor for prefix, part in parts.items() for key, tensor in part.tensors.items()},
        paths={},
    )
