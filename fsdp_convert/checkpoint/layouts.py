"""The ways in which trainers arrange a checkpoint folder, each as a way to find its models and their optimizers."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from fsdp_convert.checkpoint.formats.archive import LEGACY_MAGIC, ZIP_MAGIC
from fsdp_convert.checkpoint.formats.contents import Contents
from fsdp_convert.checkpoint.formats.damage import MAX_RANKS, inside, missing_files, parsing, read_json
from fsdp_convert.checkpoint.formats.dcp import is_dcp, read_dcp
from fsdp_convert.checkpoint.formats.safetensors_files import RANK_FILE, read_safetensors
from fsdp_convert.checkpoint.formats.torch_files import check_ranks, read_torch_files
from fsdp_convert.errors import CheckpointError
from fsdp_convert.messages import some
from fsdp_convert.storage.store import Place

Reader = Callable[[], Contents]
MODEL_FOLDER = re.compile(r"pytorch_model(?:_fsdp)?_(\d+)")
OPTIMIZER_FOLDER = re.compile(r"optim(izer)?(_\d+)?")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# The files that a library's from_pretrained reads as a model or an adapter: whole, in numbered parts, or their index.
WEIGHTS_FILE = re.compile(
    r"(?P<stem>model|pytorch_model|diffusion_pytorch_model|adapter_model|pytorch_lora_weights)(?P<variant>\.\w+)?"
    r"(?:-\d+-of-\d+)?\.(?:safetensors|bin)(?:\.index(?:\.\w+)?\.json)?"
)
NOT_WEIGHTS = re.compile(
    r"(optim|(lr_)?scheduler|scaler|sampler|rng|random_states|training_args|extra_state|custom_checkpoint|dl_state"
    r"|dataloader|train_state|meta\.pt|data\.pt).*"
)
MAIN_LABELS = ("0", "actor", "model", "policy")
_ROLES = (*MAIN_LABELS[1:], "critic", "ref")


@dataclass(frozen=True)
class Layout:
    """One model of a checkpoint."""

    label: str  # what --select calls it
    folder: Place  # where its side files are
    read: Reader
    is_pretrained: bool = False  # written by save_pretrained, so under names on disk


def _matches(pattern: str, names: list[str]) -> list[re.Match[str]]:
    return [match for name in names if (match := re.fullmatch(pattern, name))]


def _read_per_rank(folder: Place, names: str, ranks: list[int], world_size: int = 0) -> Contents:
    check_ranks(folder, names, max(world_size, max(ranks) + 1))
    return read_torch_files([folder / names.format(rank) for rank in sorted(ranks)], names)


def _rank_sets(folder: Place, stem: str) -> dict[str, Reader]:
    """The sets of `STEMrankR.pt` files, by what their names begin with."""
    found: dict[tuple[str, str], list[str]] = {}
    for match in _matches(rf"((?:{stem})rank[-_]?)(\d+)(\.(?:bin|pt|pth))", folder.files()):
        found.setdefault((match[1], match[3]), []).append(match[2])
    readers: dict[str, Reader] = {}
    for (start, suffix), ranks in found.items():
        digits = max((len(rank) for rank in ranks if rank.startswith("0")), default=1)
        names = f"{start.replace('{', '{{').replace('}', '}}')}{{:0{digits}}}{suffix}"
        world_size = int(named[1]) if (named := re.search(r"world_size_(\d+)", start)) else 0
        readers[f"{start}*{suffix}"] = partial(_read_per_rank, folder, names, [*map(int, ranks)], world_size)
    return readers


def _per_rank(folder: Place, stem: str) -> Iterator[tuple[str, Reader]]:
    """accelerate's `STEM[_i]_rankR.bin` and verl's `STEM_world_size_W_rank_R.pt`."""
    by_label: dict[str, dict[str, Reader]] = {}
    for names, read in _rank_sets(folder, rf"(?:{stem})(?:_\d+)?(?:_world_size_\d+)?_").items():
        index = re.match(rf"(?:{stem})_(\d+)", names)
        by_label.setdefault(index[1] if index else "0", {})[names] = read
    for label, saves in by_label.items():
        yield label, partial(_read_only_save, folder, saves)


def _read_only_save(folder: Place, saves: dict[str, Reader]) -> Contents:
    if len(saves) > 1:
        raise CheckpointError(
            f"{folder} holds rank files of several saves ({', '.join(saves)}). "
            "Put the one that you want in a folder of its own."
        )
    return next(iter(saves.values()))()


def read_files(files: list[Place]) -> Contents:
    with parsing(files[0]):
        pickled = files[0].read(0, min(files[0].size, 16)).startswith((ZIP_MAGIC, LEGACY_MAGIC))
    return (
        read_safetensors(files) if files[0].name.endswith(".safetensors") and not pickled else read_torch_files(files)
    )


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
    return contents


def _read_numbered(folder: Place, parts: list[re.Match[str]]) -> Contents:
    """Files named `K-of-N`, without their index."""
    first, total = parts[0], min(int(parts[0][2]), MAX_RANKS)
    start, end, digits = first[0][: first.start(1)], first[0][first.end(1) :], len(first[1])
    names = [f"{start}{number:0{digits}}{end}" for number in range(1, total + 1)]
    if int(first[1]) > 0 and (absent := [name for name in names if not (folder / name).is_file()]):
        raise missing_files(folder, absent, total, [])
    return read_files([folder / part[0] for part in parts])


def _sharded(folder: Place) -> Iterator[Layout]:
    for match in _matches(MODEL_FOLDER.pattern, folder.folders()):
        yield Layout(match[1], folder, partial(read_dcp, folder / match[0]))


def _rank_files(folder: Place) -> Iterator[Layout]:
    for label, read in _per_rank(folder, "pytorch_model_fsdp|pytorch_model|model"):
        yield Layout(label, folder, read)


def _full_state_dict(folder: Place) -> Iterator[Layout]:
    for match in _matches(r"pytorch_model_fsdp(?:_(\d+))?\.bin", folder.files()):
        yield Layout(match[1] or "0", folder, partial(read_files, [folder / match[0]]))


def _plain_dcp(folder: Place) -> Iterator[Layout]:
    if shards := _matches(RANK_FILE.pattern, folder.files()):
        yield Layout("0", folder, partial(read_safetensors, [folder / match[0] for match in shards]))
    elif is_dcp(folder):
        yield Layout("0", folder, partial(read_dcp, folder))


def _whole_files(folder: Place, stems: tuple[str, ...]) -> Iterator[Layout]:
    is_pretrained = (folder / "config.json").is_file()
    for name in (f"{stem}.{suffix}" for suffix in ("safetensors", "bin") for stem in stems):
        stem, suffix = name.split(".")
        if (folder / name).is_file():
            for match in _matches(rf"{stem}(?:_(\d+))?\.{suffix}", folder.files()):
                yield Layout(match[1] or "0", folder, partial(read_files, [folder / match[0]]), is_pretrained)
            return
        if (index := folder / f"{name}.index.json").is_file():
            yield Layout("0", folder, partial(_read_indexed, index), is_pretrained)
            return
        if parts := _matches(rf"{stem}-(\d+)-of-(\d+)\.{suffix}", folder.files()):
            yield Layout("0", folder, partial(_read_numbered, folder, parts), is_pretrained)
            return


def pretrained_weights(folder: Place) -> Iterator[Layout]:
    return _whole_files(folder, ("model", "pytorch_model", "diffusion_pytorch_model"))


def _adapter(folder: Place) -> Iterator[Layout]:
    return (replace(layout, is_pretrained=False) for layout in _whole_files(folder, ("adapter_model",)))


def _own_rank_files(folder: Place) -> Iterator[Layout]:
    """A script's own name for its per-rank files, such as `ckpt_rank_0.pt`."""
    sets = [read for names, read in _rank_sets(folder, ".*").items() if not NOT_WEIGHTS.match(names)]
    if len(sets) == 1 and _matches(r".*rank[-_]?0*[1-9]\d*\.\w+", folder.files()):
        yield Layout("0", folder, sets[0])


def _roles(folder: Place) -> Iterator[Layout]:
    for role in (name for name in _ROLES if name in folder.folders()):
        yield from (replace(layout, label=role) for layout in find_layouts(folder / role)[:1])


# Master weights come first: a FULL_STATE_DICT save also holds a save_pretrained copy, which may be rounded.
_LAYOUTS = (_sharded, _rank_files, _full_state_dict, _plain_dcp, _adapter, pretrained_weights, _roles, _own_rank_files)


def find_layouts(folder: Place) -> list[Layout]:
    """The models in a checkpoint folder, the main one first."""
    for find in _LAYOUTS:
        if layouts := list(find(folder)):
            return sorted(layouts, key=lambda layout: int(layout.label) if layout.label.isdigit() else 0)
    return []


def single_file(file: Place) -> Layout:
    return Layout("0", file.parent, partial(read_files, [file]))


def _numbering(layout: Layout) -> tuple[str, str]:
    """The model's index, and the suffix that accelerate gives to the files of that index."""
    index = layout.label if layout.label.isdigit() else "0"
    return index, "" if index == "0" else f"_{index}"


def optimizer_folder(layout: Layout) -> Place | None:
    index, suffix = _numbering(layout)
    names = (f"optimizer_{index}", f"optimizer{suffix}", f"optim{suffix}")
    owners = (layout.folder, layout.folder.parent) if layout.label == "model" else (layout.folder,)
    return next((owner / name for owner in owners for name in names if is_dcp(owner / name)), None)


def find_optimizer(layout: Layout) -> Reader | None:
    """The optimizer's own files. It may instead share the model's."""
    if place := optimizer_folder(layout):
        return partial(read_dcp, place)
    folder, (index, suffix) = layout.folder, _numbering(layout)
    for label, read in _per_rank(folder, "optimizer|optim"):
        if label == index:
            return read
    for place in (folder / f"optimizer{suffix}.bin", folder / f"optimizer{suffix}.pt"):
        if place.is_file():
            return partial(read_torch_files, [place])
    return None
