"""What deleting a checkpoint would lose. A file or tensor is in the output, is training state, or keeps its step."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fsdp_convert import thresholds
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.file_names import MANIFEST, WEIGHT_SUFFIXES, FileKind, file_kind, is_state
from fsdp_convert.checkpoint.layouts import Reader, find_layouts, pretrained_weights, read_files
from fsdp_convert.checkpoint.sidecars import card_fields, has_model_config
from fsdp_convert.checkpoint.skip_reasons import SkipReason
from fsdp_convert.checkpoint.training_state import holds_weights, optimizer_roots
from fsdp_convert.checks.levels import Verification
from fsdp_convert.errors import CheckpointError, ConversionError
from fsdp_convert.formats.archive import Archive, ZipEntry
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import parsing, read_json
from fsdp_convert.formats.dcp import read_dcp
from fsdp_convert.formats.meshes import pieces_of
from fsdp_convert.libraries.differences import differences, is_incidental, model_differences, scale_changes
from fsdp_convert.libraries.witness import WITNESS_FILE
from fsdp_convert.messages import some
from fsdp_convert.plan.plan import unused_tensors
from fsdp_convert.plan.saved_tokenizer import CONFIG, FAST, SavedTokenizer
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.compare import is_copy
from fsdp_convert.tensors.dtypes import dtype_name
from fsdp_convert.tensors.lazy import Lazy, main_dtype

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".pkl")
_OUR_RECORDS = ("base_model.txt", WITNESS_FILE)
_NAME_A_BASE = ("adapter_config.json", "base_model.txt", MANIFEST)
_STATE_NUMEL = 16  # a scheduler or a loss scaler keeps a few floats, and more may be weights
_STATE_BYTES = 1 << 20  # of a file of training state that cannot be looked into
_LOST_BY_NOTE = {
    "ranks-differ": "the other ranks' values of the tensors that differ by rank",
    "padding-assumed": "the rows of the embeddings that were taken for padding",
}


@dataclass(frozen=True)
class Losses:
    """What a checkpoint holds and its output does not."""

    usual: list[str] = field(default_factory=list)  # what converting is known to leave behind, such as the optimizer
    unaccounted: list[str] = field(default_factory=list)  # everything else, which keeps the step


def find_losses(verified: Verification, output: Place) -> Losses:
    """The losses of an output whose values have passed the `full` level."""
    expected, checkpoint = verified.expected, verified.expected.checkpoint
    held = [*expected.adapter.tensors.values()] if expected.adapter else [*expected.weights.values()]
    held += [*expected.passthrough.values(), *expected.extras.tensors()]
    skipped = set(unused_tensors(expected, held, expected.skipped).values())
    files = _FileAccounts(expected, output)
    left = [path for path, file in all_files(checkpoint.place).items() if not files.accounts_for(path, file)]

    usual = ["the optimizer's state, which resuming needs"] if has_known_optimizer(checkpoint) else []
    if files.has_state or any(skip.reason is SkipReason.TRAINING_STATE for skip in skipped):
        usual.append("the trainer's state, settings and logs")
    kept = verified.fidelity.update_kept
    if verified.is_rounded and (dtype := main_dtype(checkpoint.tensors.values())):
        share = f" (the output keeps {kept:.0%} of what training changed)" if verified.fidelity.is_telling else ""
        usual.append(f"the weights' {dtype_name(dtype)} precision{share}")
    if expected.unmerged and not expected.adapter:
        usual.append("the unmerged adapter")

    unaccounted = sorted({str(skip) for skip in skipped if skip.reason.keeps_step})
    unaccounted += [f"the tensor {name}" for name in verified.absent_extras]
    unaccounted += [loss for code, loss in _LOST_BY_NOTE.items() if expected.notes.has(code)]
    if _hides_weights(checkpoint.contents):
        unaccounted.append("the tensors inside a pickled object, which may be another model's")
    if verified.is_quantised:
        unaccounted.append("the unquantised weights")
    # Master weights are another matter: mixed-precision training itself computed with their nearest values.
    if expected.unmerged and kept is not None and kept + (verified.fidelity.margin or 0) < thresholds.MERGE_KEPT:
        unaccounted.append(f"{1 - kept:.0%} of the adapter's update, which --rounding stochastic would keep")
    if len(expected.sources) > 1:
        unaccounted.append("each averaged step's own weights")
    if left:
        unaccounted.append(some(dict.fromkeys(map(_without_rank, left)), 8))
    return Losses(usual, unaccounted)


def has_known_optimizer(checkpoint: Checkpoint) -> bool:
    """Megatron's has no reader of its own, since it lies among the weights without its parameter groups."""
    return bool(checkpoint.optimizer or checkpoint.optimizer_size)


def _hides_weights(contents: Contents) -> bool:
    """Whether the model's files may have floats that are no tensors of its state dict, as a pickled module's are."""
    keys = [key for key in contents.archives if not any(map(is_state, key.split(".")))]
    files = [file for file in contents.shard_files if file.name.endswith(WEIGHT_SUFFIXES)]
    with suppress(CheckpointError), parsing(contents.place):
        hidden = [entry for key in keys for entry in contents.archives[key]().storages()]
        for archive in (Archive(file) for file in files if not file.name.endswith(".safetensors")):
            hidden += set(archive.storages()) - set(_tensor_storages(archive.root))
        return any(map(_may_be_weight, hidden))
    return True


def _tensor_storages(value: Any) -> Iterator[ZipEntry]:
    """Those of the tensors in nested dicts and lists."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensor_storages(item)
    elif pieces := pieces_of(value):
        yield from (saved.entry for _, saved in pieces.parts)


def _may_be_weight(storage: ZipEntry) -> bool:
    return storage.element.is_floating_point and storage.size > _STATE_NUMEL * storage.element.itemsize


def _without_rank(path: str) -> str:
    """A folder of shards stands for its files."""
    return path.rpartition("/")[0] or path if path.endswith((".distcp", ".metadata")) else path


def all_files(folder: Place) -> dict[str, Place]:
    """All that deleting a folder would remove, by path. A link or an unreadable folder is listed and not entered."""
    if folder.is_file():
        return {folder.name: folder}
    files = {}
    for name in sorted(folder.entries):
        place = folder / name
        is_closed = place.local and (place.local.is_symlink() or not os.access(place.local, os.R_OK | os.X_OK))
        if place.is_file() or is_closed:
            files[name] = place
        else:
            files |= {f"{name}/{path}": file for path, file in all_files(place).items()}
    return files


def is_state_file(path: str) -> bool:
    """Whether a path within a step is named as training state. Its folder's name does not cover a user's notes."""
    name = path.rpartition("/")[2]
    is_part = file_kind(name) in (FileKind.TRAINING_STATE, FileKind.SHARD, FileKind.INDEX, FileKind.TORCH_FILE)
    is_saved = name.endswith((*TORCH_SUFFIXES, ".json", ".distcp", ".metadata"))
    return file_kind(path) is FileKind.TRAINING_STATE and is_part and is_saved


@dataclass
class _FileAccounts:
    """Accounts for the files of one step. A name chooses the test, and the contents must pass it."""

    expected: Skeleton
    output: Place
    has_state: bool = False
    _is_accounted: dict[str, bool] = field(default_factory=dict)  # files that are judged together, such as shards

    def __post_init__(self) -> None:
        checkpoint = self.expected.checkpoint
        self._judge(checkpoint.contents, True)
        with suppress(CheckpointError):
            if checkpoint.optimizer and checkpoint.optimizer_files:
                optimizer = checkpoint.optimizer()
                self._judge(optimizer, not holds_weights(optimizer))

    def _judge(self, contents: Contents, verdict: bool) -> bool:
        for file in (*contents.index_files, *contents.shard_files):
            self._is_accounted.setdefault(file.path, verdict)
        return verdict

    def accounts_for(self, path: str, file: Place) -> bool:
        if file.path in self._is_accounted:
            return self._is_accounted[file.path]
        if not file.is_file():  # deleting a link to a folder of shards leaves those shards
            return any(known.startswith(f"{file.path}/") for known in self._is_accounted)
        try:
            if self._is_state(path, file):
                self.has_state = True
                return True
            return self._is_in_output(path, file)
        except ConversionError:
            return False

    def _is_state(self, path: str, file: Place) -> bool:
        if file_kind(file.name) in (FileKind.LOG, FileKind.MARKER) or file.name in _OUR_RECORDS:
            return True
        if file.name in self.expected.checkpoint.trainer.settings and not _is_model_config(file):
            return bool(self.expected.architecture.class_name)  # beside bare weights, they alone describe the model
        if file.name == "README.md":
            return _is_generated_card(file)
        if not is_state_file(path):
            return False
        if file.name.endswith(TORCH_SUFFIXES):
            return _holds_only_state(file)
        if file.name.endswith(".json"):
            return True
        contents = read_dcp(file.parent)
        return self._judge(contents, not holds_weights(contents))

    def _is_in_output(self, path: str, file: Place) -> bool:
        kind = file_kind(file.name)
        if kind in (FileKind.WEIGHTS, FileKind.SHARD, FileKind.INDEX, FileKind.TORCH_FILE):
            return not file.size or self._is_copy_of_model(file)
        if file.name in ("adapter_config.json", "lora_train_meta.json"):
            adapter = self.expected.trained.adapter
            return adapter is not None and not scale_changes(adapter.config, read_json(file))
        if (twin := self._twin(path)) is None:
            return False
        if file.size == twin.size and file.read() == twin.read():
            return True
        if _is_model_config(file):
            return self._has_same_config(file, twin)
        return file.name.endswith(".json") and _holds_fields(file, twin)

    def _twin(self, path: str) -> Place | None:
        """The file that a loader reads in place of this one: the output's, or else the base's under an adapter."""
        folders = [self.output]
        if self.expected.adapter and not self.expected.base.is_own_config:
            folders.append(self.expected.base.folder)
        parts = path.split("/")
        twins = (folder / "/".join(parts[start:]) for folder in folders for start in range(len(parts)))
        return next((twin for twin in twins if twin.is_file()), None)

    def _has_same_config(self, file: Place, twin: Place) -> bool:
        """Parsed configs are compared, so that spellings and the corrections that the tensors prove do not count."""
        expected = self.expected
        if expected.adapter:
            loaded = expected.architecture.as_base(read_json(twin))
            return not model_differences(loaded.parsed_config, self._parsed(file, is_corrected=False))
        saved = self._parsed(file, is_corrected=file.parent == expected.checkpoint.sidecars.config_folder())
        changes = differences(self._parsed(twin, is_corrected=False), saved, deep=True)
        return all(wanted is None or _holds_value(path[-1], found, wanted) for path, found, wanted in changes)

    def _parsed(self, config: Place, *, is_corrected: bool) -> dict[str, Any]:
        architecture = self.expected.architecture
        return (architecture if is_corrected else architecture.as_saved(read_json(config))).parsed_config

    def _is_copy_of_model(self, file: Place) -> bool:
        """Whether a file is part of a second save of the same weights, as trainers export beside their shards."""
        layouts = [*pretrained_weights(file.parent), *find_layouts(file.parent)]
        readers: list[Reader] = [*(layout.read for layout in layouts), partial(read_files, [file])]
        for read in readers:
            contents = read()
            if file.path in {part.path for part in (*contents.index_files, *contents.shard_files)}:
                return self._judge(contents, self._holds_only_copies(contents))
        return False

    def _holds_only_copies(self, contents: Contents) -> bool:
        if contents.foreign or not contents.tensors:
            return False
        if all(self._has_original(name, tensor) for name, tensor in contents.tensors.items()):
            return True
        loaded = self.expected.architecture.match_saved(contents.tensors)  # the form on disk may be another
        return all(self._has_original(name, tensor) for name, tensor in (loaded.tensors | loaded.unmatched).items())

    def _has_original(self, name: str, tensor: Lazy) -> bool:
        return any(is_copy(tensor, original) for original in self._originals.get(_position(name, tensor), ()))

    @cached_property
    def _originals(self) -> dict[object, dict[Lazy, None]]:
        expected, originals = self.expected, dict[object, dict[Lazy, None]]()
        adapter = expected.trained.adapter.tensors if expected.trained.adapter else {}
        models = (expected.checkpoint.tensors, adapter, expected.trained.weights, expected.weights)
        for tensors in (*models, *expected.extras.files.values()):
            for name, tensor in tensors.items():
                originals.setdefault(_position(name, tensor), {})[tensor] = None
        return originals


def _is_model_config(file: Place) -> bool:
    return file.name == "config.json" and has_model_config(file.parent)


def _position(name: str, tensor: Lazy) -> object:
    """A tensor's shape, and the numbers of its layer and expert. Exports rename tensors, but keep these."""
    return tensor.shape, *(part for part in name.split(".") if part.isdigit())


def _holds_only_state(file: Place) -> bool:
    """Whether a torch file has no floats but an optimizer's. A script can save a moving average under any name."""
    with suppress(CheckpointError):
        if optimizer_roots(contents := read_files([file])):
            return not holds_weights(contents)
    try:
        with parsing(file):
            return not any(map(_may_be_weight, Archive(file).storages()))
    except CheckpointError:
        return file.size <= _STATE_BYTES


def _is_generated_card(file: Place) -> bool:
    """PEFT and sentence-transformers write a model card with every save. PEFT's is the Hub's blank form."""
    from huggingface_hub import ModelCard, ModelCardData

    fields = card_fields(file.parent)
    if "generated_from_trainer" in (fields.get("tags") or ()):
        return True
    if fields.get("library_name") != "peft":
        return False
    blank = ModelCard.from_template(ModelCardData()).text.splitlines()
    with parsing(file):
        written = set(ModelCard(file.read().decode()).text.splitlines()) - set(blank)
    return all(re.search(r"### Framework versions|- PEFT \d", line) for line in written)


def _holds_fields(file: Place, twin: Place) -> bool:
    """Whether the twin of a JSON file has all its fields, once they are spelt as a conversion writes them."""
    with parsing(file):
        found, wanted = json.loads(twin.read()), json.loads(file.read())
    if not (isinstance(found, dict) and isinstance(wanted, dict)):
        return bool(found == wanted)
    if file.name == CONFIG:
        fast = file.parent / FAST
        saved = SavedTokenizer({CONFIG: file.read()} | ({FAST: fast.read()} if fast.is_file() else {}))
        saved.respell_for_v4(SavedTokenizer({CONFIG: twin.read()}))
        wanted = saved.document(CONFIG)
    return all(_holds_value(key, found.get(key), wanted[key]) for key in wanted if not is_incidental(key))


def _holds_value(key: str, found: Any, wanted: Any) -> bool:
    """A conversion adds the trained stop tokens to the base's."""
    if key == "eos_token_id" and isinstance(found, list):
        return all(token in found for token in (wanted if isinstance(wanted, list) else [wanted]))
    return bool(found == wanted)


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
    """The paths that a file links to, or records as its base or as the source of its tokenizer or config.

    A local folder has those that the files at its top record.
    """
    if file.local and file.local.is_symlink():
        yield str(file.local.parent / file.local.readlink())
    with suppress(CheckpointError), parsing(file):
        if (folder := file.local) and folder.is_dir():  # it is not listed, since it may be a large data set
            yield from (
                target for name in _NAME_A_BASE if (folder / name).is_file() for target in _targets(file / name)
            )
        elif file.name == "adapter_config.json":
            yield str(read_json(file).get("base_model_name_or_path"))
        elif file.name == "base_model.txt":
            yield file.read().decode("utf-8-sig").strip()
        elif file.name == MANIFEST:
            manifest = read_json(file)
            recorded = [(manifest["base"] or {}).get("name"), *manifest["options"].values()]
            yield from (value.partition(" (")[0] for value in recorded if isinstance(value, str))  # less a digest
