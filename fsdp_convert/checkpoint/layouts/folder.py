"""The ways in which trainers lay out a model and its optimizer in one folder."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from fsdp_convert.checkpoint.file_names import MODEL_FOLDER, may_hold_weights
from fsdp_convert.checkpoint.formats.dcp import is_dcp, read_dcp
from fsdp_convert.checkpoint.formats.safetensors_files import RANK_FILE, read_safetensors
from fsdp_convert.checkpoint.formats.torch_files import read_torch_files
from fsdp_convert.checkpoint.layouts.file_sets import (
    FileSet,
    Reader,
    matches,
    numbers_are_ranks,
    per_rank,
    rank_sets,
    read_files,
    read_indexed,
    read_numbered,
)
from fsdp_convert.storage.store import Place

_ANY_RANK_FILE = r".*rank[-_]?"


@dataclass(frozen=True)
class Layout:
    """One model of a checkpoint, not yet read."""

    label: str  # what --select calls it
    folder: Place  # where its side files are
    read: Reader
    is_pretrained: bool = False  # written by save_pretrained, so under names on disk
    parents: tuple[Place, ...] = ()  # the folders around `folder` that can hold its optimizer, nearest first


def _sharded(folder: Place) -> Iterator[Layout]:
    for match in matches(MODEL_FOLDER.pattern, folder.folders()):
        yield Layout(match[1], folder, partial(read_dcp, folder / match[0]))


def _rank_files(folder: Place) -> Iterator[Layout]:
    for index, files in per_rank(folder, "pytorch_model_fsdp|pytorch_model|model").items():
        yield Layout(index, folder, files.read)


def _full_state_dict(folder: Place) -> Iterator[Layout]:
    for match in matches(r"pytorch_model_fsdp(?:_(\d+))?\.bin", folder.files()):
        yield Layout(match[1] or "0", folder, partial(read_files, [folder / match[0]]))


def _plain_dcp(folder: Place) -> Iterator[Layout]:
    if shards := matches(RANK_FILE.pattern, folder.files()):
        yield Layout("0", folder, partial(read_safetensors, [folder / match[0] for match in shards]))
    elif is_dcp(folder):
        yield Layout("0", folder, partial(read_dcp, folder))


def _whole_files(folder: Place, stems: tuple[str, ...]) -> Iterator[Layout]:
    is_pretrained = (folder / "config.json").is_file()
    for name in (f"{stem}.{suffix}" for suffix in ("safetensors", "bin") for stem in stems):
        stem, suffix = name.split(".")
        if (folder / name).is_file():
            for match in matches(rf"{stem}(?:_(\d+))?\.{suffix}", folder.files()):
                yield Layout(match[1] or "0", folder, partial(read_files, [folder / match[0]]), is_pretrained)
            return
        if (index := folder / f"{name}.index.json").is_file():
            yield Layout("0", folder, partial(read_indexed, index), is_pretrained)
            return
        if parts := matches(rf"{stem}-(\d+)-of-(\d+)\.{suffix}", folder.files()):
            yield Layout("0", folder, partial(read_numbered, folder, parts), is_pretrained)
            return


def pretrained_weights(folder: Place) -> Iterator[Layout]:
    """The model that `save_pretrained` wrote to a folder, if any."""
    return _whole_files(folder, ("model", "pytorch_model", "diffusion_pytorch_model"))


def _adapter(folder: Place) -> Iterator[Layout]:
    layouts = _whole_files(folder, ("adapter_model", "pytorch_lora_weights"))
    return (replace(layout, is_pretrained=False) for layout in layouts)


# Master weights come first: a FULL_STATE_DICT save also holds a save_pretrained copy, which may be rounded.
_LAYOUTS = (_sharded, _rank_files, _full_state_dict, _plain_dcp, _adapter, pretrained_weights)


def find_layouts(folder: Place) -> list[Layout]:
    """The models that lie directly in a folder under the file names of a known trainer, the main one first."""
    for find in _LAYOUTS:
        if layouts := list(find(folder)):
            return sorted(layouts, key=lambda layout: int(layout.label))
    return []


def is_export(folder: Place) -> bool:
    """Whether a folder's weights are already as `from_pretrained` reads them."""
    return next((find for find in _LAYOUTS if any(find(folder))), None) in (_adapter, pretrained_weights)


def loose_files(folder: Place) -> dict[str, Reader]:
    """Files under a script's own names that can hold a model. A set such as `ckpt_rank_R.pt` goes by its first file."""
    names = [name for name in folder.files() if may_hold_weights(name)]
    if numbers_are_ranks(folder):
        names = [name for name in names if not re.fullmatch(r"model_\d+\.pt", name)]
    readers: dict[str, Reader] = {name: partial(read_files, [folder / name]) for name in names}
    for files, read in rank_sets(folder, _ANY_RANK_FILE).values():
        if len(files) > 1 and files[0].name in readers:
            for file in files:
                readers.pop(file.name, None)
            readers[files[0].name] = read
    return {name: cache(read) for name, read in sorted(readers.items())}


def file_layout(file: Place) -> Layout:
    """The model in a weights file, with the other ranks' files if it is one of a set."""
    sets = rank_sets(file.parent, _ANY_RANK_FILE).values()
    read = next((read for files, read in sets if len(files) > 1 and file in files), partial(read_files, [file]))
    return Layout("0", file.parent, read)


def _numbering(layout: Layout) -> tuple[str, str]:
    """The model's index, and the suffix that accelerate gives to the files of that index."""
    index = layout.label if layout.label.isdigit() else "0"
    return index, "" if index == "0" else f"_{index}"


def optimizer_folder(layout: Layout) -> Place | None:
    """The DCP folder that holds the model's optimizer alone."""
    index, suffix = _numbering(layout)
    names = (f"optimizer_{index}", f"optimizer{suffix}", f"optim{suffix}")
    folders = [owner / name for owner in (layout.folder, *layout.parents) for name in names if name in owner.entries]
    nested = [folder / "optim" for folder in folders if "optim" in folder.entries]  # NeMo RL's
    return next(filter(is_dcp, [*folders, *nested]), None)


def find_optimizer(layout: Layout) -> FileSet | None:
    """The optimizer's own files. It may instead share the model's."""
    if place := optimizer_folder(layout):
        return FileSet([place / name for name in place.files()], partial(read_dcp, place))
    index, suffix = _numbering(layout)
    for folder in (layout.folder, *layout.parents):
        if files := per_rank(folder, "optimizer|optim").get(index):
            return files
        for file in (folder / f"optimizer{suffix}.bin", folder / f"optimizer{suffix}.pt"):
            if file.is_file():
                return FileSet([file], partial(read_torch_files, [file]))
    return None
