"""Finding and opening the base, and telling whether it is the one that a checkpoint names."""

import os
import re
from contextlib import suppress

from fsdp_convert.checkpoint.adapters import PEFT_CONFIG, PEFT_WEIGHTS, adapter_names, read_adapter_config
from fsdp_convert.checkpoint.base import AdapterBase, Base, hub_of, open_repo, weight_layout
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.lora_settings import open_config
from fsdp_convert.checkpoint.sidecars import NamedBase
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import NoteKind, Notes
from fsdp_convert.storage.remote import is_url, without_password
from fsdp_convert.storage.store import Place, Store
from fsdp_convert.tensors.compare import sample_differs

_SNAPSHOT = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/[^/]+/?")
# A QLoRA adapter is meant to be merged into the model that its base was quantised from.
_PRECISION = re.compile(r"([-_.](unsloth|bnb|gptq|awq|(int|nf|fp|bf|mxfp|nvfp)\d+|\d-?bit|w\da\d+|dynamic|hf))+$")
_SAMPLED_TENSORS = 16


class Bases:
    """Opens each base once, however many steps are converted."""

    def __init__(self, local: Store) -> None:
        self.local = local
        self._opened: dict[tuple[str, str | None], Base] = {}

    def open(self, name: StrPath, revision: str | None, subfolder: str | None = None) -> Base:
        """The whole repo. With `subfolder`, only that folder needs to be a model."""
        base = self._open(os.fspath(name), revision, ())
        _ = base.chain[-1].parts(subfolder)[0].config  # refuses a folder that is no model
        return base

    def _open(self, name: str, revision: str | None, above: tuple[str, ...]) -> Base:
        """`above` are the adapters that led here."""
        if (name, revision) not in self._opened:
            folder = open_repo(name, revision, self.local)
            label = without_password(name) if hub_of(folder) or is_url(name) else folder.path
            if label in above:
                raise ModelError(f"{label} is among its own bases.")
            base = Base(folder, label)
            if file := _adapter_file(folder):
                adapted = self._open_adapted(folder, (*above, label))
                base = AdapterBase(adapted.folder, label, file=file, adapted=adapted)
            self._opened[name, revision] = base
        return self._opened[name, revision]

    def _open_adapted(self, adapter: Place, above: tuple[str, ...]) -> Base:
        config = read_json(adapter / PEFT_CONFIG)
        name, failure = config.get("base_model_name_or_path"), "It names none."
        if name and isinstance(name, str):
            try:
                return self._open(self._nearby(name, adapter), config.get("revision"), above)
            except ModelError as error:
                failure = str(error)
        raise ModelError(
            f"{adapter} is an adapter, and its own base cannot be opened. {failure} Correct base_model_name_or_path in "
            f"its {PEFT_CONFIG}, or convert it with --base and --merge first, and pass the result as --base."
        )

    def find(self, checkpoint: Checkpoint, options: SourceOptions, notes: Notes) -> Base:
        """The base that --base gives, else the one that the checkpoint names, else the checkpoint's own config."""
        if options.base is not None:
            base = self.open(options.base, options.base_revision, options.subfolder)
            with suppress(CheckpointError, OSError):  # --base is how users get past a damaged record
                if named := self._named(checkpoint, options):
                    self._compare(base, named, checkpoint, notes)
            return base
        named, own, failure = self._named(checkpoint, options), checkpoint.sidecars.config_folder(), ""
        if named:
            try:
                base = self.open(self._nearby(named.name, checkpoint.place), options.base_revision, options.subfolder)
                source = "the run's model card" if named.place.name == "README.md" else "the checkpoint"
                notes.add("note", "base-recorded", f"the base is {base.name}, as {source} records")
                return base
            except ModelError as error:
                failure = f" The base that it names cannot be opened: {error}"
        if own:
            if named:  # a card or a trainer's settings are not part of the model, which is whole without them
                kind: NoteKind = "note" if named.place.name.endswith((".md", ".yaml")) else "warning"
                notes.add(kind, "own-config", f"the checkpoint's own config is used.{failure}")
            return Base(own, checkpoint.name, is_own_config=True)
        raise ModelError(
            f"{checkpoint.place} holds no config, so the model cannot be rebuilt from it alone.{failure} Pass --base "
            "with the model that training started from (a Hub id or a folder), or --raw to consolidate the tensors "
            "under their own names."
        )

    def _named(self, checkpoint: Checkpoint, options: SourceOptions) -> NamedBase | None:
        named = checkpoint.sidecars.named_base()
        if named is None and options.adapter_config:
            place = open_config(options.adapter_config)
            name = read_adapter_config(place).get("base_model_name_or_path")
            return NamedBase(name, place) if name and isinstance(name, str) else None
        return named

    def _compare(self, base: Base, named: NamedBase, checkpoint: Checkpoint, notes: Notes) -> None:
        """Say if the checkpoint names another model. Only an adapter depends on the base's weights."""
        if (is_same := self._is_same(base, named.name, checkpoint.place)) is True:
            return
        text = f"{named.place.name} names {named.name} as the base"
        if not adapter_names(list(checkpoint.tensors)):
            notes.add(
                "note", "other-base-named", f"{text}; the config and the other files are those of --base {base.name}"
            )
        elif is_same is None:
            notes.add(
                "assumption", "base-assumed-same", f"{text}, and --base {base.name} is taken to be the same model"
            )
        else:
            notes.add(
                "warning",
                "other-base-named",
                f"{text}, but --base {base.name} is another model. An adapter works only on the weights that it was "
                "trained on",
            )

    def _is_same(self, base: Base, name: str, checkpoint: Place) -> bool | None:
        """None if neither weights nor names can tell. The Hub is asked only about a Hub base of another name."""
        located, verdict = self._nearby(name, checkpoint), None
        is_alike = any(_is_same_name(link.name, name) for link in base.chain)
        if Place(self.local, located).entries or (base.hub and not is_alike and not is_url(name)):
            with suppress(ModelError, CheckpointError):
                verdict = _same_start(base, self.open(located, None))
        return (is_alike or None) if verdict is None else verdict

    def _nearby(self, name: str, place: Place) -> str:
        """A relative path was relative to where training ran, which is usually above the checkpoint."""
        for _ in range(4 if place.local else 0):
            place = place.parent
            if any((place / name / file).is_file() for file in ("config.json", "model_index.json", PEFT_CONFIG)):
                return (place / name).path
        return name


def _adapter_file(folder: Place) -> Place | None:
    """The weights that PEFT loads, if the folder is an adapter's. Some trainers put a config.json there too."""
    files = (folder / name for name in (PEFT_WEIGHTS, "adapter_model.bin") if name in folder.entries)
    return next(files, None) if PEFT_CONFIG in folder.entries and weight_layout(folder) is None else None


def _is_same_name(first: str, second: str) -> bool:
    """Whether two ids or paths end in the same model's name. Repos sometimes drop a prefix such as `Meta-`."""
    ours, theirs = f"-{_model_name(first)}", f"-{_model_name(second)}"
    return ours.endswith(theirs) or theirs.endswith(ours)


def _model_name(name: str) -> str:
    cached = _SNAPSHOT.fullmatch(name)
    last = re.split(r"/|--", cached["repo"] if cached else name.rstrip("/"))[-1]
    return re.sub(r"[_.]", "-", _PRECISION.sub("", last.lower()))


def _same_start(given: Base, named: Base) -> bool | None:
    """Whether training can have recorded `named` if it started from `given`. None if that cannot be told.

    A model keeps its name when an adapter is merged into it in memory, so any base beneath `given` will do.
    """
    folders = [link.named_folder.local for link in given.chain]
    if (folder := named.named_folder.local) and folder.resolve() in [own.resolve() for own in folders if own]:
        return True
    is_same_model = _same_weights(given.chain[-1], named.chain[-1])
    if isinstance(named, AdapterBase):
        return False if is_same_model and not isinstance(given, AdapterBase) else None
    return (is_same_model or None) if isinstance(given, AdapterBase) else is_same_model


def _same_weights(first: Base, second: Base) -> bool | None:
    """Compare the start of one matrix of each kind, allowing for a copy in a narrower dtype. None if there are none."""
    if first is second:
        return True
    if first.is_quantized or second.is_quantized:
        return None
    ours, theirs = first.tensors, second.tensors
    shared = [name for name, t in ours.items() if name in theirs and len(t.shape) > 1 and t.shape == theirs[name].shape]
    kinds = {re.sub(r"\d+", "", name): name for name in shared if ours[name].numel}
    for name in list(kinds.values())[:_SAMPLED_TENSORS]:
        if sample_differs(ours[name], theirs[name]) and sample_differs(theirs[name], ours[name]):
            return False
    return True if kinds else None
