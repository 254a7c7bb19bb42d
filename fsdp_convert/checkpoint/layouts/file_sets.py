"""Sets of files that together hold one state dict, found by their names and read on demand."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fsdp_convert.checkpoint.formats.archive import LEGACY_MAGIC, ZIP_MAGIC
from fsdp_convert.checkpoint.formats.contents import Contents
from fsdp_convert.checkpoint.formats.damage import MAX_RANKS, inside, missing_files, parsing, read_json
from fsdp_convert.checkpoint.formats.safetensors_files import read_safetensors
from fsdp_convert.checkpoint.formats.torch_files import check_ranks, read_torch_files
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.storage.store import Place

Reader = Callable[[], Contents]


class FileSet(NamedTuple):
    files: list[Place]
    read: Reader


def matches(pattern: str, names: list[str]) -> list[re.Match[str]]:
    return [match for match in map(re.compile(pattern).fullmatch, names) if match]


def rank_sets(folder: Place, start: str) -> dict[str, FileSet]:
    """The sets of `torch.save` files whose names are `start` and then a rank, each under a glob of its names."""
    found: dict[tuple[str, str], list[str]] = {}
    for match in matches(rf"({start})(\d+)(\.(?:bin|pt|pth))", folder.files()):
        found.setdefault((match[1], match[3]), []).append(match[2])
    sets = {}
    for (prefix, suffix), ranks in found.items():
        digits = max((len(rank) for rank in ranks if rank.startswith("0")), default=1)
        names = f"{prefix.replace('{', '{{').replace('}', '}}')}{{:0{digits}}}{suffix}"
        named_size = int(named[1]) if (named := re.search(r"world_size_(\d+)", prefix)) else 0
        files = [folder / f"{prefix}{rank}{suffix}" for rank in sorted(ranks, key=int)]
        world_size = max(named_size, max(map(int, ranks)) + 1)
        sets[f"{prefix}*{suffix}"] = FileSet(files, partial(_read_ranks, files, names, world_size))
    return sets


def _read_ranks(files: list[Place], names: str, world_size: int) -> Contents:
    check_ranks(files[0].parent, names, world_size)
    return read_torch_files(files, names)


def numbers_are_ranks(folder: Place) -> bool:
    """Whether torchtitan's `torch_checkpointing` wrote a folder. Elsewhere, `model_3.pt` is of step or epoch 3."""
    return "metadata.pkl" in folder.entries or "train_state_0.pt" in folder.entries


def per_rank(folder: Place, stem: str) -> dict[str, FileSet]:
    """The per-rank files of each model, under the model's index.

    They are accelerate's `STEM[_i]_rankR.bin`, verl's `STEM_world_size_W_rank_R.pt` or torchtitan's `STEM_R.pt`.
    """
    by_index: dict[str, dict[str, FileSet]] = {}
    for names, files in rank_sets(folder, rf"(?:{stem})(?:_\d+)?(?:_world_size_\d+)?_rank[-_]?").items():
        index = re.match(rf"(?:{stem})_(\d+)", names)
        by_index.setdefault(index[1] if index else "0", {})[names] = files
    if not by_index and numbers_are_ranks(folder) and (saves := rank_sets(folder, rf"(?:{stem})_")):
        by_index["0"] = saves
    return {index: _only_save(folder, saves) for index, saves in by_index.items()}


def _only_save(folder: Place, saves: dict[str, FileSet]) -> FileSet:
    def refuse() -> Contents:
        raise CheckpointError(
            f"{folder} holds rank files of several saves ({', '.join(saves)}). "
            "Put the one that you want in a folder of its own."
        )

    return FileSet([], refuse) if len(saves) > 1 else next(iter(saves.values()))


def read_files(files: list[Place]) -> Contents:
    """Whole tensors in safetensors or `torch.save` files. Some scripts give a pickle the suffix `.safetensors`."""
    with parsing(files[0]):
        pickled = files[0].read(0, min(files[0].size, 16)).startswith((ZIP_MAGIC, LEGACY_MAGIC))
    return (
        read_safetensors(files) if files[0].name.endswith(".safetensors") and not pickled else read_torch_files(files)
    )


def read_indexed(index: Place) -> Contents:
    with parsing(index):
        listed = read_json(index)["weight_map"]
        files = [inside(index.parent, name, index) for name in sorted(set(listed.values()))]
        if absent := [file.name for file in files if not file.is_file()]:
            raise missing_files(index.parent, absent, len(files), [])
        contents = read_files(files)
    if lost := [name for name in listed if name not in contents.tensors and name not in contents.values]:
        raise CheckpointError(
            f"{index} lists {some(lost)}, which its files do not hold, so they come from different saves. "
            "Copy the whole folder again."
        )
    contents.index_files = [index]
    return contents


def read_numbered(folder: Place, parts: list[re.Match[str]]) -> Contents:
    """Files named `K-of-N`, without their index."""
    first, total = parts[0], min(int(parts[0][2]), MAX_RANKS)
    start, end, digits = first[0][: first.start(1)], first[0][first.end(1) :], len(first[1])
    names = [f"{start}{number:0{digits}}{end}" for number in range(1, total + 1)]
    if int(first[1]) > 0 and (absent := [name for name in names if not (folder / name).is_file()]):
        raise missing_files(folder, absent, total, [])
    return read_files([folder / part[0] for part in parts])
