"""The ways in which trainers lay out a model and its optimizer in one folder."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from fsdp_convert.checkpoint.file_names import (
    ADAPTER_STEMS,
    MODEL_FOLDER,
    MODEL_STEMS,
    PRETRAINED_FILE,
    may_hold_weights,
    position_of,
)
from fsdp_convert.checkpoint.trainers import DEEPSPEED
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import LEGACY_MAGIC, ZIP_MAGIC
from fsdp_convert.formats.contents import Contents, digest_of
from fsdp_convert.formats.damage import MAX_RANKS, inside, missing_files, parsing, read_json
from fsdp_convert.formats.dcp import is_dcp, read_dcp
from fsdp_convert.formats.safetensors_files import RANK_FILE, read_safetensors
from fsdp_convert.formats.torch_files import check_ranks, read_torch_files
from fsdp_convert.formats.zero import ZERO_FILE, is_zero, read_zero
from fsdp_convert.messages import some
from fsdp_convert.storage.store import Place

Reader = Callable[[], Contents]

_ANY_RANK_FILE = r".*rank[-_]?"


class FileSet(NamedTuple):
    """Files that together hold one state dict."""

    files: list[Place]
    read: Reader


@dataclass(frozen=True)
class Layout:
    """One model of a checkpoint, not yet read."""

    label: str  # what --select calls it
    folder: Place  # where its sidecar files are
    read: Reader
    names: Collection[str] = ()  # the files in `folder` that belong to it, and so are no models of their own
    is_pretrained: bool = False  # written by save_pretrained, so under names on disk
    parents: tuple[Place, ...] = ()  # the folders around `folder` that can hold its optimizer, nearest first


def _matches(pattern: str | re.Pattern[str], names: Iterable[str]) -> list[re.Match[str]]:
    return [match for match in map(re.compile(pattern).fullmatch, names) if match]


def _zero(folder: Place) -> Iterator[Layout]:
    if is_zero(folder):
        yield Layout("0", folder, partial(read_zero, folder), list(filter(ZERO_FILE.fullmatch, folder.files())))
    elif save := zero_save(folder):
        yield Layout("0", folder, partial(read_zero, save))
        for match in _matches(MODEL_FOLDER, folder.folders()):  # accelerate's further models
            yield Layout(match[1], folder, partial(read_zero, folder / match[0]))


def zero_save(folder: Place) -> Place | None:
    """The subfolder with DeepSpeed's files, if a folder is one checkpoint around that, as Trainer's steps are.

    A folder whose subfolders are DeepSpeed's numbered saves is otherwise a run, and they are its steps.
    """
    marker, inner = folder / DEEPSPEED.done_marker, folder.folders()
    names = inner if marker.is_file() else [match[0] for match in _matches(r"global_step\d+|pytorch_model", inner)]
    numbered = list(filter(position_of, names))
    is_step = (position := position_of(folder.name)) and position.unit and len(numbered) == 1
    if numbered and not (is_step or "trainer_state.json" in folder.entries):
        return None
    saves = [name for name in names if is_zero(folder / name)]
    if len(saves) > 1:  # accelerate saves its main model first, so `latest` names another
        meant = "pytorch_model" if "pytorch_model" in saves else read_marker(marker)
        saves = [name for name in saves if name == meant]
    return folder / saves[0] if saves else None


def read_marker(file: Place) -> str:
    """The short text in which a trainer names its last save. It is empty if the file is absent or being rewritten."""
    with suppress(CheckpointError):
        return file.read(0, min(file.size, 256)).decode(errors="replace").strip()
    return ""


def _shard_folders(folder: Place) -> Iterator[Layout]:
    for match in _matches(MODEL_FOLDER, folder.folders()):
        yield Layout(match[1], folder, partial(read_dcp, folder / match[0]))


def _rank_files(folder: Place) -> Iterator[Layout]:
    for index, (files, read) in _per_rank(folder, "pytorch_model_fsdp|pytorch_model|model").items():
        yield Layout(index, folder, read, [file.name for file in files])


def _full_state_dict(folder: Place) -> Iterator[Layout]:
    for match in _matches(r"pytorch_model_fsdp(?:_(\d+))?\.bin", folder.files()):
        yield Layout(match[1] or "0", folder, partial(read_files, [folder / match[0]]), [match[0]])


def _plain_dcp(folder: Place) -> Iterator[Layout]:
    if names := [match[0] for match in _matches(RANK_FILE, folder.files())]:
        yield Layout("0", folder, partial(read_safetensors, [folder / name for name in names]), names)
    elif is_dcp(folder):
        yield Layout("0", folder, partial(read_dcp, folder))


def _adapter(folder: Place) -> Iterator[Layout]:
    return _whole_files(folder, ADAPTER_STEMS, is_pretrained=False)


def pretrained_weights(folder: Place) -> Iterator[Layout]:
    """The model that `save_pretrained` wrote to a folder, if any."""
    return _whole_files(folder, MODEL_STEMS, is_pretrained=(folder / "config.json").is_file())


# Master weights come first: a ZeRO or FULL_STATE_DICT save also holds a save_pretrained copy, which may be rounded.
_LAYOUTS = (_zero, _shard_folders, _rank_files, _full_state_dict, _plain_dcp, _adapter, pretrained_weights)


def find_layouts(folder: Place) -> list[Layout]:
    """The models that lie directly in a folder under the file names of a known trainer, the main one first."""
    for find in _LAYOUTS:
        if layouts := list(find(folder)):
            return sorted(layouts, key=lambda layout: int(layout.label))
    return []


def is_export(folder: Place) -> bool:
    """Whether a folder's weights are already as `from_pretrained` reads them."""
    return next((find for find in _LAYOUTS if any(find(folder))), None) in (_adapter, pretrained_weights)


def laid_out_files(folder: Place) -> dict[str, str]:
    """The files that belong to some layout, each with the label of its model."""
    return {name: layout.label for find in _LAYOUTS for layout in find(folder) for name in layout.names}


def loose_files(folder: Place) -> list[str]:
    """Files under a script's own names that can hold a model. A set such as `ckpt_rank_R.pt` goes by its first file."""
    if not (names := list(filter(may_hold_weights, folder.files()))):
        return []
    later_ranks = {file.name for files, _ in _rank_sets(folder, _ANY_RANK_FILE).values() for file in files[1:]}
    return sorted(set(names) - later_ranks - laid_out_files(folder).keys())


def file_layout(file: Place) -> Layout:
    """The model in a weights file, with the other ranks' files if it is one of a set."""
    sets = _rank_sets(file.parent, _ANY_RANK_FILE).values()
    read = next((read for files, read in sets if len(files) > 1 and file in files), partial(read_files, [file]))
    return Layout("0", file.parent, cache(read))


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
        if files := _per_rank(folder, "optimizer|optim").get(index):
            return files
        for file in (folder / f"optimizer{suffix}.bin", folder / f"optimizer{suffix}.pt"):
            if file.is_file():
                return FileSet([file], partial(read_torch_files, [file]))
    return None


def _numbering(layout: Layout) -> tuple[str, str]:
    """The model's index, and the suffix that accelerate gives to the files of that index."""
    index = layout.label if layout.label.isdigit() else "0"
    return index, "" if index == "0" else f"_{index}"


# One file for each rank.


def _per_rank(folder: Place, stem: str) -> dict[str, FileSet]:
    """The per-rank files of each model, under the model's index.

    They are accelerate's `STEM[_i]_rankR.bin`, verl's `STEM_world_size_W_rank_R.pt` or torchtitan's `STEM_R.pt`.
    """
    by_index: dict[str, dict[str, FileSet]] = {}
    for names, files in _rank_sets(folder, rf"(?:{stem})(?:_\d+)?(?:_world_size_\d+)?_rank[-_]?").items():
        index = re.match(rf"(?:{stem})_(\d+)", names)
        by_index.setdefault(index[1] if index else "0", {})[names] = files
    # Only torchtitan numbers its ranks so. Elsewhere, `model_3.pt` is of step or epoch 3.
    is_torchtitan = "metadata.pkl" in folder.entries or "train_state_0.pt" in folder.entries
    if not by_index and is_torchtitan and (saves := _rank_sets(folder, rf"(?:{stem})_")):
        by_index["0"] = saves
    return {index: _only_save(folder, saves) for index, saves in by_index.items()}


def _rank_sets(folder: Place, start: str) -> dict[str, FileSet]:
    """The sets of `torch.save` files whose names are `start` and then a rank, each under a glob of its names."""
    found: dict[tuple[str, str], list[str]] = {}
    for match in _matches(rf"({start})(\d+)(\.(?:bin|pt|pth))", folder.files()):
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


def _only_save(folder: Place, saves: dict[str, FileSet]) -> FileSet:
    def refuse() -> Contents:
        raise CheckpointError(
            f"{folder} holds rank files of several saves ({', '.join(saves)}). "
            "Put the one that you want in a folder of its own."
        )

    first, *others = saves.values()
    return FileSet([file for save in saves.values() for file in save.files], refuse) if others else first


# Whole tensors, as `save_pretrained` writes them.


def _whole_files(folder: Place, stems: tuple[str, ...], is_pretrained: bool) -> Iterator[Layout]:
    """The first form that a loader would look for. The folder's other forms are copies of it."""
    files = folder.files()
    forms = [match[0] for match in _matches(PRETRAINED_FILE, files) if match["stem"] in stems and not match["variant"]]
    for stem, suffix in ((stem, suffix) for suffix in ("safetensors", "bin") for stem in stems):
        if f"{stem}.{suffix}" in forms:
            read = partial(read_files, [folder / f"{stem}.{suffix}"])
            yield Layout("0", folder, read, forms, is_pretrained)
            for match in _matches(rf"{stem}_(\d+)\.{suffix}", files):  # accelerate's further models
                yield Layout(match[1], folder, partial(read_files, [folder / match[0]]), [match[0]], is_pretrained)
            return
        if (index := f"{stem}.{suffix}.index.json") in forms:
            yield Layout("0", folder, partial(_read_indexed, folder / index), forms, is_pretrained)
            return
        if parts := _matches(rf"{stem}-(\d+)-of-(\d+)\.{suffix}", forms):
            yield Layout("0", folder, partial(_read_numbered, folder, parts), forms, is_pretrained)
            return


def read_files(files: list[Place]) -> Contents:
    """Whole tensors in safetensors or `torch.save` files. Some scripts give a pickle the suffix `.safetensors`."""
    with parsing(files[0]):
        is_pickled = files[0].read(0, min(files[0].size, 16)).startswith((ZIP_MAGIC, LEGACY_MAGIC))
    is_safetensors = files[0].name.endswith(".safetensors") and not is_pickled
    return read_safetensors(files) if is_safetensors else read_torch_files(files)


def _read_indexed(index: Place) -> Contents:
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


def _read_numbered(folder: Place, parts: list[re.Match[str]]) -> Contents:
    """Files named `K-of-N`, without their index."""
    first, total = parts[0], min(int(parts[0][2]), MAX_RANKS)
    start, end, digits = first[0][: first.start(1)], first[0][first.end(1) :], len(first[1])
    names = [f"{start}{number:0{digits}}{end}" for number in range(1, total + 1)]
    if int(first[1]) > 0 and (absent := [name for name in names if not (folder / name).is_file()]):
        raise missing_files(folder, absent, total, [])
    return read_files([folder / part[0] for part in parts])


# A sentence-transformers model, which is saved as one folder for each of its modules.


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
        shard_files=[file for part in parts.values() for file in part.shard_files],
        paths={},
    )


# Checkpoints of other frameworks, each with the tool that converts it.

_FOREIGN = {
    r"mp_rank_\d+(_\d+)*|\.zarray|.*\.nemo": (
        "a Megatron-LM or NeMo checkpoint in a legacy format",
        "Megatron Bridge, or save it again with Megatron-LM's --ckpt-convert-format torch_dist",
    ),
    r"_CHECKPOINT_METADATA|manifest\.ocdbt|flax_model.*\.msgpack": (
        "a JAX checkpoint",
        "Orbax or your trainer's exporter",
    ),
    r".*\.data-\d{5}-of-\d{5}|tf_model\.h5|saved_model\.pb": (
        "a TensorFlow checkpoint",
        "transformers 4's from_tf=True",
    ),
    r".*\.gguf": ("a GGUF file", "transformers' from_pretrained(gguf_file=...)"),
    r"consolidated\.\d\d\.pth": ("a checkpoint in Meta's own format", "transformers' convert_llama_weights_to_hf.py"),
    r".*rank-\d+-of-\d+\.pth|rank\d+-of-\d+-.*\.bin": (
        "a PyTorch/XLA FSDP checkpoint",
        "python -m torch_xla.distributed.fsdp.consolidate_sharded_ckpts",
    ),
}
_MAX_FOREIGN_FOLDERS = 32


def refuse_foreign_names(place: Place, names: Collection[str]) -> None:
    for pattern, (kind, tool) in _FOREIGN.items():
        if _matches(pattern, names):
            raise CheckpointError(f"{place} is {kind}, not an FSDP one. Convert it with {tool}.")


def refuse_foreign_files(folder: Place, depth: int = 0) -> None:
    refuse_foreign_names(folder, folder.entries)
    if depth:
        for name in folder.folders()[:_MAX_FOREIGN_FOLDERS]:
            refuse_foreign_files(folder / name, depth - 1)
