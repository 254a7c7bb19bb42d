"""What would break if a step were deleted: links into it, and outputs and adapters that were made from its files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fsdp_convert.checkpoint.file_names import MANIFEST
from fsdp_convert.checks.losses import all_files
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import parsing, read_json
from fsdp_convert.storage.store import Place


def find_dependents(steps: list[Place], kept: list[Place]) -> dict[Place, Place]:
    """For each step, something in or beside the `kept` folders that depends on it, if anything does."""
    links_first = sorted(steps, key=lambda step: not Path(step.path).is_symlink())  # so that a link's target wins
    by_path = {Path(os.path.realpath(step.path)): step for step in links_first if step.local}
    by_name = {step.name: step for step in steps}

    def steps_at(target: str) -> list[Place]:
        """A path that does not exist here was recorded elsewhere or in part, so only its names can be compared."""
        if not os.path.lexists(target):
            return [by_name[name] for name in target.split("/") if name in by_name]
        first_hop = Path(os.path.realpath(Path(target).parent), Path(target).name)
        paths = (first_hop, Path(os.path.realpath(target)))
        return [by_path[folder] for path in paths for folder in (path, *path.parents) if folder in by_path]

    dependents = {step: folder for folder in kept for step in steps_at(folder.path)}
    beside = [parent / name for parent in {folder.parent for folder in kept} for name in parent.entries]
    for file in [*(file for folder in kept for file in all_files(folder).values()), *beside]:
        for step in (step for target in _targets(file) for step in steps_at(target)):
            if not f"{file.path}/".startswith(f"{step.path}/"):
                dependents.setdefault(step, file)
    return dependents


def _targets(file: Place) -> Iterator[str]:
    """The paths that a file links to, or records as its base or as the source of its tokenizer or config."""
    if file.local and file.local.is_symlink():
        yield str(file.local.parent / file.local.readlink())
    with suppress(CheckpointError), parsing(file):
        if file.name == "adapter_config.json":
            yield str(read_json(file).get("base_model_name_or_path"))
        elif file.name == "base_model.txt":
            yield file.read().decode("utf-8-sig").strip()
        elif file.name == MANIFEST:
            manifest = read_json(file)
            recorded = [(manifest["base"] or {}).get("name"), *manifest["options"].values()]
            yield from (value.partition(" (")[0] for value in recorded if isinstance(value, str))  # less a digest
