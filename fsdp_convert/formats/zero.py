"""DeepSpeed's checkpoints: a model file with names and shapes, and each rank's partition of the master weights."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

from fsdp_convert.deferred import torch
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.archive import Archive, Saved, dense, plain
from fsdp_convert.formats.contents import Contents, digest_of, integers, text
from fsdp_convert.formats.damage import (
    COPY_AGAIN,
    MAX_RANKS,
    Unsupported,
    missing_files,
    parsing,
    readable_or_not,
    unsupported,
)
from fsdp_convert.formats.partitions import FlatGroup
from fsdp_convert.formats.torch_files import read_torch_files
from fsdp_convert.messages import some
from fsdp_convert.storage.store import Place, parallel_map
from fsdp_convert.tensors.boxes import Box, is_row_major
from fsdp_convert.tensors.dtypes import ELEMENT_TYPES, raw_bytes
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import grouped
from fsdp_convert.tensors.stored import Unreadable

ZERO_FILE = re.compile(
    r"(?P<bf16>bf16_)?(zero_pp_rank_(?P<rank>\d+)_)?mp_rank_(?P<mp_rank>\d+)_(?P<kind>model|optim)_states\.pt"
)
# The entries of a folder that only such a save has.
_UNSUPPORTED = {
    r"expp_rank_.*|(layer_\d+_)?expert_\d+_mp_rank_.*": "expert parallelism",
    r"layer_\d+-(model_\d+-)?model_states\.pt": "pipeline parallelism",
    "offloaded_tensors": "NVMe offload",
}
_DESCRIPTIONS = ("param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params", "ds_config")
_STAGES = {"optimizer_states": 1, "gradients": 2, "weights": 3}
_MATCHED_NUMEL = 4096


class _Optimizer(NamedTuple):
    """What one rank's optimizer saved."""

    file: Place
    digest: str
    stage: int
    world_size: int
    masters: list[Saved]  # its partition of each flat group
    gaps: list[list[int]] | None  # the padding after each parameter of each flat group
    state: dict[int, dict[str, Any]]  # each flat group's slots, such as `exp_avg`
    groups: list[dict[str, Any]] | None  # torch's `param_groups`, whose members are flat groups


class _Count(Lazy):
    """A number that DeepSpeed's own optimizers keep as such, and torch's as a tensor."""

    def __init__(self, count: float) -> None:
        self.count, self.shape, self.element = count, (), ELEMENT_TYPES["float32"]

    def fill(self, box: Box, out: torch.Tensor) -> None:
        out.fill_(self.count)


def is_zero(folder: Place) -> bool:
    return any(map(ZERO_FILE.fullmatch, folder.entries))


def read_zero(folder: Place) -> Contents:
    """The model, with master weights where it has any, and the optimizer's state by name under `optimizer`."""
    model_files, optimizers = _find_ranks(folder)
    with parsing(first := model_files[0]):
        root = _open(first).root
        if root.get("mp_world_size", 1) > 1 and all("mp_rank_00" in rank.file.name for rank in optimizers):
            raise _unsupported(folder, "tensor or pipeline parallelism")  # and the other ranks' files are missing
        if optimizers:
            groups = _named_groups(first, root["param_shapes"], optimizers[0])
        else:
            optimizers, groups = _matched_groups(first, root)
        contents = _read_model(first, left_out=(*_DESCRIPTIONS, "optimizer") if groups else _DESCRIPTIONS)
        masters: dict[str, Lazy] = {}
        for number, group in enumerate(groups):
            masters |= group.cut([rank.masters[number] for rank in optimizers], f"parameter group {number}")
        digests, frozen = _read_frozen(model_files, root)
        _place_weights(contents, masters, frozen, root)
        if groups:
            _place_state(contents, groups, optimizers)
            contents.format, contents.world_size = f"ZeRO-{optimizers[0].stage}", len(optimizers)
        elif root.get("param_shapes") or "optimizer_state_dict" in (root.get("optimizer") or ()):
            contents.lacks_masters = True
    contents.digest = digest_of([*digests, *(rank.digest for rank in optimizers)])
    contents.shard_files = list(dict.fromkeys([*(rank.file for rank in optimizers), *model_files]))
    return contents


# Finding and parsing the ranks' files.


def _unsupported(folder: Place, feature: str) -> Unsupported:
    return Unsupported(
        f"{folder} is a DeepSpeed checkpoint with {feature}, which is unsupported. Load it with the code that saved "
        "it, and save the whole model, as `save_16bit_model` or your trainer's exporter does."
    )


def _find_ranks(folder: Place) -> tuple[list[Place], list[_Optimizer]]:
    """The model files and the optimizers, by rank. Below stage 3 there is one model file, which can do without them."""
    for pattern, feature in _UNSUPPORTED.items():
        if any(map(re.compile(pattern).fullmatch, folder.entries)):
            raise _unsupported(folder, feature)
    found = list(filter(None, map(ZERO_FILE.fullmatch, folder.files())))
    # Sequence parallelism numbers its ranks as model-parallel ones too, but keeps one set of partitions.
    mp_size = max(int(match["mp_rank"]) for match in found) + 1
    if any(int(match["rank"] or 0) % mp_size != int(match["mp_rank"]) for match in found):
        raise _unsupported(folder, "tensor or pipeline parallelism")

    def require(pattern: str, count: int) -> list[Place]:
        names = [pattern.format(rank, rank % mp_size) for rank in range(min(count, MAX_RANKS))]
        if absent := [rank for rank, name in enumerate(names) if name not in folder.entries]:
            raise missing_files(folder, [names[rank] for rank in absent], count, absent)
        return [folder / name for name in names]

    present = sorted((match for match in found if match["kind"] == "optim"), key=lambda match: int(match["rank"] or 0))
    if len({match["bf16"] for match in present}) > 1:
        raise CheckpointError(f"{folder} holds rank files of two saves, with and without bf16_. Remove the older ones.")
    world_size = sum(bool(match["rank"]) for match in found if match["kind"] == "model")
    is_stage_3, prefix = world_size > 0, "*"
    if present:
        first = _read_optimizer(folder / present[0][0])
        world_size, is_stage_3, prefix = first.world_size, first.stage == 3, present[0]["bf16"] or ""
    files = require(prefix + "zero_pp_rank_{}_mp_rank_{:02}_optim_states.pt", world_size)
    if is_stage_3:
        model_files = require("zero_pp_rank_{}_mp_rank_{:02}_model_states.pt", world_size)
    else:
        model_files = require("mp_rank_00_model_states.pt", 1)
    optimizers = parallel_map(_read_optimizer, files, waits=not folder.local)
    _check_one_save(folder, optimizers)
    return model_files, optimizers


def _open(file: Place) -> Archive:
    """Only its name says whose partition a file holds, so that must be the name under which it was saved."""
    archive = Archive(file)
    if ZERO_FILE.fullmatch(original := f"{archive.saved_as}.pt") and original != file.name:
        raise CheckpointError(f"{file} was saved as {original}, so it holds another rank's values. {COPY_AGAIN}")
    return archive


def _tensor(value: Any) -> Saved:
    if (saved := dense(value)) is None:
        raise ValueError("a partition is not a plain tensor")
    return saved


def _read_optimizer(file: Place) -> _Optimizer:
    with parsing(file):
        archive = _open(file)
        fields = archive.root["optimizer_state_dict"]
        if not {"fp32_flat_groups", "single_partition_of_fp32_groups"} & fields.keys():
            raise _unsupported(file.parent, "the layout of a release before 0.6")
        counts = fields["partition_count"]
        counts = set(integers(counts if isinstance(counts, list) else [counts]))
        if len(counts) > 1 or "ds_zero_partition_groups" in fields:
            raise _unsupported(file.parent, "expert parallelism")
        stage = fields.get("zero_stage", 1)  # the bfloat16 optimizer saves none, and partitions as stage 1 does
        if not isinstance(stage, int):  # an enum, which early releases of Python 3.11 pickle by name
            stage = stage.args[-1] if stage.args else _STAGES[stage.kind]
        masters = fields["fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"]
        inner = fields["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]
        if isinstance(inner, list):  # an elastic checkpoint
            inner = {"state": dict(enumerate(inner)), "param_groups": None}
        masters, gaps = list(map(_tensor, masters)), fields.get("param_alignment_paddings")
        return _Optimizer(
            file, archive.digest, stage, counts.pop(), masters, gaps, inner["state"], inner["param_groups"]
        )


def _check_one_save(folder: Place, optimizers: list[_Optimizer]) -> None:
    """All ranks count the same steps, and no two have trained the same values."""

    def progress(rank: _Optimizer) -> str:
        with parsing(rank.file):
            steps = [own.get("step") for own in [*rank.state.values(), *(rank.groups or ())]]
            counts = [saved.entry.checksum if (saved := dense(step)) else step for step in steps]
        return repr((rank.stage, rank.world_size, len(rank.masters), counts))

    *fewer, _ = sorted(grouped(optimizers, progress).values(), key=len) or [[]]
    if odd := [rank.file.name for same in fewer for rank in same]:
        others = some((rank.file.name for rank in optimizers if rank.file.name not in odd), 1)
        raise CheckpointError(f"{some(odd)} in {folder} comes from another step or run than {others}. {COPY_AGAIN}")
    trained = (rank for rank in optimizers if rank.state and any(part.entry.checksum for part in rank.masters))
    for twins in grouped(trained, lambda rank: rank.digest).values():
        # Where few values are trained on many ranks, several can hold nothing but padding.
        if len(twins) > 1 and any(any(_first_bytes(part)) for part in twins[0].masters):
            raise CheckpointError(
                f"{some(rank.file.name for rank in twins)} in {folder} are equal, so one rank's file was copied over "
                f"another's. {COPY_AGAIN}"
            )


def _first_bytes(part: Saved) -> bytes:
    """The start of a tensor's whole storage."""
    storage = part.entry.storage()
    return storage.place.read(storage.start, min(storage.size, _MATCHED_NUMEL * part.element.itemsize))


# Which parameters the flat groups hold.


def _named_groups(file: Place, shapes: Any, rank: _Optimizer) -> list[FlatGroup]:
    if not isinstance(shapes, list):
        raise _unsupported(file.parent, "no list of its groups' parameters, as before release 0.6")
    if len(shapes) != len(rank.masters):
        raise CheckpointError(
            f"{file} and {rank.file.name} have other parameter groups: they are of two runs. {COPY_AGAIN}"
        )
    groups = []
    for number, own in enumerate(shapes):
        gaps = integers(rank.gaps[number]) if rank.gaps else [0] * len(own)
        named = {text(name): integers(shape) for name, shape in own.items()}
        groups.append(FlatGroup(named, None if rank.stage == 3 else gaps))
    return groups


def _matched_groups(file: Place, root: dict[str, Any]) -> tuple[list[_Optimizer], list[FlatGroup]]:
    """Stage 0 saves its masters without names, one for each storage of the 16-bit weights, which they round to.

    Nothing is returned unless that shows where each belongs. Masters that look alike go in the model's order.
    """
    fields = root.get("optimizer") or {}
    lists = fields.get("fp32_groups") or [[flat] for flat in fields.get("fp32_groups_flat", ())]
    masters = [(number, _tensor(value)) for number, own in enumerate(lists) for value in own]
    if not masters:
        return [], []
    weights = {name: saved for name, value in root["module"].items() if (saved := dense(value))}
    names = {saved: name for name, saved in reversed(weights.items()) if name not in root["buffer_names"]}
    storages = grouped(reversed(names), lambda saved: saved.entry)
    dtype = max(storages, key=lambda entry: entry.size).element.dtype

    def looks(part: Saved) -> tuple[int, bytes]:
        values = torch.frombuffer(bytearray(_first_bytes(part) or 8), dtype=part.element.dtype)
        return part.entry.size // part.element.itemsize, raw_bytes(values.to(dtype)).tobytes()

    alike = grouped(storages.values(), lambda views: looks(views[0]))
    groups: dict[Saved, FlatGroup] = {}
    for key, own in grouped(masters, lambda master: looks(master[1])).items():
        if len(own) != len(alike.get(key, ())) or own[0][0] != own[-1][0]:
            return [], []
        for (_, master), views in zip(own, alike[key]):
            shapes = {names[view]: view.sizes for view in sorted(views, key=lambda view: view.offset)}
            is_dense = all(is_row_major(part.sizes, part.strides) for part in (master, *views))
            if not is_dense or sum(map(prod, shapes.values())) != prod(master.sizes):
                return [], []
            groups[master] = FlatGroup(shapes, [0] * len(shapes))
    inner, flats = fields["optimizer_state_dict"], [master for _, master in masters]
    rank = _Optimizer(file, "", 0, 1, flats, None, inner["state"], inner["param_groups"])
    return [rank], [groups[master] for master in flats]


# Putting the state dict together.


def _read_model(file: Place, left_out: tuple[str, ...]) -> Contents:
    """The model's entries at the top, beside what the trainer added to the file, such as its scheduler."""
    whole = read_torch_files([file])
    contents = Contents(file.parent, whole.format, keeps_order=True)
    for key, path in whole.paths.items():
        if path[0] not in left_out:
            name, path = (key.removeprefix("module."), path[1:]) if path[0] == "module" else (key, path)
            contents.paths[name] = path
            if key in whole.tensors:
                contents.tensors[name] = whole.tensors[key]
            elif key in whole.values:
                contents.values[name] = whole.values[key]
            else:
                contents.foreign[name] = whole.foreign[key]
    return contents


def _read_frozen(files: list[Place], root: dict[str, Any]) -> tuple[list[str], dict[str, Lazy]]:
    """The model files' digests, and the frozen parameters, of which each of those files has a share."""
    shapes = {text(name): integers(shape) for name, shape in (root.get("frozen_param_shapes") or {}).items()}

    def read(file: Place) -> tuple[str, dict[str, Saved | None]]:
        with parsing(file):
            archive = _open(file)
            return archive.digest, {name: dense(archive.root["frozen_param_fragments"][name]) for name in shapes}

    ranks = parallel_map(read, files, waits=not files[0].local)

    def join(name: str) -> Lazy:
        if len(parts := [part for _, own in ranks if (part := own[name])]) < len(ranks):
            raise unsupported(files[0], name, "tensor of a class of its own")
        return FlatGroup({name: shapes[name]}).cut(parts, name)[name]

    return [digest for digest, _ in ranks], {name: readable_or_not(files[0], partial(join, name)) for name in shapes}


def _place_weights(contents: Contents, masters: dict[str, Lazy], frozen: dict[str, Lazy], root: dict[str, Any]) -> None:
    """Put the masters in place of their rounded copies, or of the empty tensors that stand for them at stage 3."""
    module, tensors = root["module"], contents.tensors
    # Not every release lists the ties below stage 3, but there they are views of one storage.
    views = {name: saved for name, value in module.items() if (saved := dense(value)) and prod(saved.sizes)}
    trained = {views[name]: name for name in masters if name in views}
    owners = dict(root.get("shared_params") or {}) | {name: trained[at] for name, at in views.items() if at in trained}
    # A model that overrides `state_dict()` has its copies under other names than its parameters have.
    renamed = {(0,), *(tensor.shape for name, tensor in masters.items() if name not in module)}
    contents.rounded = {name: tensors[name] for name in trained.values() if tensors[name].shape == masters[name].shape}
    parameters = module.keys() - root.get("buffer_names", ())
    kept = {name: tensor for name, tensor in tensors.items() if not (name in parameters and tensor.shape in renamed)}
    found = frozen | kept | masters
    # An alias goes with its owner, also where that was frozen and left out.
    placed = {name: found.get(owners.get(name, name)) for name in [*module, *found]}
    contents.tensors = {name: tensor for name, tensor in placed.items() if tensor}


def _place_state(contents: Contents, groups: list[FlatGroup], optimizers: list[_Optimizer]) -> None:
    """Give each parameter its own part of its flat group's state, as an optimizer without ZeRO would hold it."""
    first, order = optimizers[0], {name: position for position, name in enumerate(contents.tensors)}
    # Older releases of FusedAdam count the steps in the group.
    steps = {number: group.get("step") for group in first.groups or () for number in group["params"]}
    for number, group in enumerate(groups):
        ranks = [{"step": steps.get(number)} | rank.state.get(number, {}) for rank in optimizers]
        for slot in (slot for slot, value in ranks[0].items() if value is not None):
            for name, tensor in _slot(group, slot, [own.get(slot) for own in ranks], first.file).items():
                contents.tensors[key := f"optimizer.state.{name}.{slot}"] = tensor
                contents.paths[key] = ("optimizer", "state", name, slot)

    def named_groups() -> list[dict[str, Any]]:
        if first.groups is None or 0 < len(first.state) < len(groups):
            raise _unusable(first.file, "lacks the settings or the state of some parameter groups")
        result = []
        with parsing(first.file):
            for group in plain(first.groups):
                names = [name for number in group["params"] for name in groups[number].shapes]
                settings = {key: value for key, value in group.items() if key not in ("step", "param_names")}
                result.append(settings | {"params": sorted(names, key=order.__getitem__)})
        return result

    contents.values["optimizer.param_groups"] = named_groups
    contents.paths["optimizer.param_groups"] = ("optimizer", "param_groups")


def _slot(group: FlatGroup, slot: str, values: list[Any], file: Place) -> dict[str, Lazy]:
    """Each parameter's tensor for one slot, from every rank's value. A count is the same for the whole group."""
    parts = [part for value in values if (part := dense(value))]
    if isinstance(values[0], int | float):
        return {name: _Count(values[0]) for name in group.shapes}
    if parts and not parts[0].sizes:
        return {name: FlatGroup({name: ()}).cut(parts[:1], slot)[name] for name in group.shapes}
    with suppress(CheckpointError):
        if len(parts) == len(values):
            return group.cut(parts, slot)
    error = _unusable(file, f"keeps {slot} in another form than one value for each weight, as 8-bit optimizers do")
    return dict.fromkeys(group.shapes, Unreadable(error))


def _unusable(file: Place, fault: str) -> Unsupported:
    return Unsupported(f"The optimizer in {file} {fault}. To resume without its state, pass --weights-only.")
