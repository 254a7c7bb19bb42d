"""The model that training started from: which it is, its config and its weights."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fsdp_convert.checkpoint.adapters import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    adapter_config_in,
    adapter_names,
    read_adapter_config,
)
from fsdp_convert.checkpoint.checkpoint import Checkpoint, open_checkpoint
from fsdp_convert.checkpoint.file_names import MODEL_STEMS, PRETRAINED_FILE
from fsdp_convert.checkpoint.layouts import Layout, pretrained_weights, read_files
from fsdp_convert.checkpoint.quantisation import Weights, dequantise, unquantised
from fsdp_convert.checkpoint.sidecars import NamedBase, card_fields
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import NoteKind, Notes
from fsdp_convert.storage.hub import HubStore, looks_like_path
from fsdp_convert.storage.remote import is_url, open_place
from fsdp_convert.storage.store import LocalStore, Place, Store
from fsdp_convert.tensors.compare import sample_differs
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import leaves

_LICENCE_FIELDS = ("license", "license_name", "license_link")
_MAX_SUBFOLDERS = 32
_SNAPSHOT = re.compile(r".*/models--(?P<repo>[^/]+)/snapshots/[^/]+/?")
# A QLoRA adapter is meant to be merged into the model that its base was quantised from.
_PRECISION = re.compile(r"([-_.](unsloth|bnb|gptq|awq|(int|nf|fp|bf|mxfp|nvfp)\d+|\d-?bit|w\da\d+|dynamic|hf))+$")
_SAMPLED_TENSORS = 16


def named_class(config: dict[str, Any]) -> str | None:
    """A config that was saved from a live FSDP2 model names a subclass that exists nowhere."""
    names = config.get("architectures") or [config.get("_class_name")]
    return str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names[0] else None


def _weight_layout(folder: Place) -> Layout | None:
    """The files that a loader reads by default, or else those of one variant, such as `model.fp16.safetensors`."""
    if layout := next(pretrained_weights(folder), None):
        return layout
    variants: dict[tuple[bool, str, str], list[Place]] = {}
    for match in filter(None, map(PRETRAINED_FILE.fullmatch, folder.files())):
        if match["variant"] and match["stem"] in MODEL_STEMS and not match["index"]:
            form = (match["suffix"] == "bin", match["variant"], match["stem"])
            variants.setdefault(form, []).append(folder / match[0])
    return Layout("0", folder, partial(read_files, variants[min(variants)]), is_pretrained=True) if variants else None


def _adapter_file(folder: Place) -> Place | None:
    """The weights that PEFT loads, if the folder is an adapter's. Some trainers put a config.json there too."""
    files = (folder / name for name in (PEFT_WEIGHTS, "adapter_model.bin") if name in folder.entries)
    return next(files, None) if PEFT_CONFIG in folder.entries and _weight_layout(folder) is None else None


def hub_of(place: Place) -> HubStore | None:
    return place.store if isinstance(place.store, HubStore) else None


@dataclass
class Base:
    folder: Place
    name: str
    is_own_config: bool = False  # the checkpoint's own config stands in for a base that is not known
    fault: str | None = None  # why its weights cannot be read
    whole: "Base | None" = None  # the repo, if this is one of its subfolders
    subfolder: str | None = None
    _parts: dict[str, "Base"] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def absent(cls, checkpoint: Checkpoint) -> "Base":
        """For `--raw`, which consults no base."""
        return cls(checkpoint.place, checkpoint.name, is_own_config=True)

    @property
    def repo(self) -> Place:
        """The folder that holds its card and licence, which is above `folder` for a part."""
        return (self.whole or self).folder

    @property
    def named_folder(self) -> Place:
        """The folder that `name` names."""
        return self.repo

    @property
    def chain(self) -> list["Base"]:
        """This base and, if it is an adapter, each base beneath it. The last is a model."""
        return [self]

    def parts(self, subfolder: str | None) -> list["Base"]:
        """The models that may have been trained: the given subfolder, a pipeline's parts, or else the base itself."""
        if subfolder is not None and not self.is_own_config:
            subfolder = posixpath.normpath(subfolder)
            if not (self.folder / subfolder / "config.json").is_file():
                others = self._with_config(self.folder.folders())
                advice = f"Pass one of {some(others, 12)}" if others else "No subfolder has one, so drop the flag"
                raise ModelError(f"--subfolder {subfolder}: {self.folder / subfolder} has no config.json. {advice}.")
            names = [subfolder]
        elif (index := self.folder / "model_index.json").is_file():
            names = self._with_config(name for name in read_json(index) if name in self.folder.folders())
        else:
            names = []
        for name in names:
            self._parts.setdefault(name, Base(self.folder / name, self.name, whole=self, subfolder=name))
        return [self._parts[name] for name in names] or [self]

    def _with_config(self, folders: Iterable[str]) -> list[str]:
        return [name for name in folders if (self.folder / name / "config.json").is_file()]

    @cached_property
    def config(self) -> dict[str, Any]:
        if (self.folder / "config.json").is_file():
            return read_json(self.folder / "config.json")
        advice = "Pass a model's folder as --base"
        if (self.folder / PEFT_CONFIG).is_file():
            advice = f"It has an adapter's config, but no {PEFT_WEIGHTS}: convert it, and pass the result as --base"
        elif inner := self._with_config(self.folder.folders()[:_MAX_SUBFOLDERS]):
            advice = f"Pass the one of {some(inner, 12)} that was trained as --subfolder"
        raise ModelError(f"The base {self.folder} has no config.json. {advice}, or use --raw.")

    @property
    def hub(self) -> HubStore | None:
        return hub_of(self.folder)

    @property
    def origin(self) -> str:
        """What a library's `from_pretrained` would be given."""
        return self.name if self.hub else str(self.repo.local or self.name)

    @property
    def plain_config(self) -> dict[str, Any]:
        return unquantised(self.config)

    @property
    def named_class(self) -> str | None:
        return named_class(self.config)

    @property
    def is_quantized(self) -> bool:
        return self.weights.scheme is not None

    @property
    def tensors(self) -> dict[str, Lazy]:
        """Its weights under the names that a plain model has on disk, dequantised as they are read."""
        return self.weights.tensors

    @cached_property
    def weights(self) -> Weights:
        """Only the files' headers are read."""
        config = self.config if (self.folder / "config.json").is_file() else {}
        weights = dequantise({} if self.is_own_config else self._read_headers(), config, self.folder)
        if weights.obstacle:
            self.fault = None  # readable files would be of no more use
        return weights

    def _read_headers(self) -> dict[str, Lazy]:
        layout = _weight_layout(self.folder)
        if layout is None and self.hub and self.hub.offline:
            self.fault = (
                f"{self.hub.offline}, and the cache holds no weights of {self.name}, and perhaps not all of its other "
                f"files. Run `hf download {self.name}` where the Hub can be reached."
            )
        try:
            return layout.read().tensors if layout else {}
        except CheckpointError as error:
            self.fault = str(error)
            return {}

    @property
    def _weight_files(self) -> set[Place]:
        return {leaf.file(0) for leaf in leaves(self.tensors.values()) if leaf.numel}

    @property
    def weight_file_names(self) -> list[str]:
        """The files that a loader takes for its weights, with their index, and no other format or variant."""
        matches = [match for name in self.folder.files() if (match := PRETRAINED_FILE.fullmatch(name))]
        forms = {match[0]: (bool(match["variant"]), ".safetensors" not in match[0]) for match in matches}
        return [name for name, form in forms.items() if form == min(forms.values())]

    @property
    def is_downloaded(self) -> bool:
        """Whether its weights can be read whole without fetching them from the Hub."""
        return self.hub is None or all(file.local for file in self._weight_files)

    def fetch(self, tensors: Iterable[Lazy]) -> None:
        """Download the weight files, if most of their data is about to be read. A little is read by ranges."""
        if self.hub:
            own = set(leaves(self.tensors.values()))
            needed = own.intersection(leaves(tensors))
            if 2 * sum(node.nbytes for node in needed) > sum(node.nbytes for node in own):
                self.hub.download_weights(sorted(file.path for file in self._weight_files))

    def describe(self) -> dict[str, Any]:
        """What may be published about it, which a local path may not."""
        card = self.hub.card if self.hub and self.hub.card else card_fields(self.repo)
        hub = hub_of(self.named_folder)
        return {
            "name": self.name if hub else self.named_folder.name,
            "id": self.name if hub else None,
            "revision": hub.commit if hub else None,
            **{key: card[key] for key in _LICENCE_FIELDS if isinstance(card.get(key), str | list)},
        }


@dataclass(kw_only=True)
class AdapterBase(Base):
    """An adapter that stands for its own base with it merged in. `folder` is that of the model beneath all adapters.

    Merging needs the model's class, so the config and weights are that model's until `build_skeleton` calls `merged`.
    """

    file: Place  # of the adapter's weights
    adapted: Base

    @property
    def named_folder(self) -> Place:
        return self.file.parent

    @property
    def chain(self) -> list[Base]:
        return [self, *self.adapted.chain]

    def parts(self, subfolder: str | None) -> list[Base]:
        return [self]

    @property
    def origin(self) -> str:
        return self.adapted.origin

    @property
    def is_downloaded(self) -> bool:
        return self.adapted.is_downloaded

    def fetch(self, tensors: Iterable[Lazy]) -> None:
        self.adapted.fetch(tensors)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"adapts": self.adapted.describe()}

    def checkpoint(self, notes: Notes) -> Checkpoint:
        if hub := hub_of(self.file):
            hub.download_weights([self.file.path])
        return open_checkpoint(Step(self.file), None, notes)

    def merged(self, config: dict[str, Any], tensors: dict[str, Lazy]) -> "AdapterBase":
        """The base with the merged model's config and tensors. A quantised model still declares its scheme."""
        base, model = replace(self), self.chain[-1]
        base.config = {key: value for key, value in model.config.items() if key not in model.plain_config} | config
        base.weights = replace(model.weights, tensors=tensors)
        return base


def open_repo(name: StrPath, revision: str | None, local: Store) -> Place:
    text = os.fspath(name)
    place = open_place(text, local)
    if place.entries:
        return place
    if place.name == "config.json" and place.is_file():
        return place.parent
    if is_url(text) or looks_like_path(text):
        raise ModelError(f"{text} is not a folder with files in it. Pass a model's folder, or its id on the Hub.")
    return Place(HubStore(text, revision, local), "")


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
            label = name if hub_of(folder) or is_url(name) else folder.path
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
            place = open_config(options.adapter_config, self.local)
            name = saved_adapter_config(checkpoint, options).get("base_model_name_or_path")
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


def saved_adapter_config(checkpoint: Checkpoint, options: SourceOptions) -> dict[str, Any]:
    """The one that --adapter-config names, or else the checkpoint's own, or else nothing."""
    given = options.adapter_config
    place = open_config(given, LocalStore()) if given else checkpoint.sidecars.adapter_config(options.adapter_name)
    return read_adapter_config(place) if place else {}


def open_config(path: StrPath, local: Store) -> Place:
    place = open_place(os.fspath(path), local)
    place = (adapter_config_in(place) or place / PEFT_CONFIG) if place.entries else place
    if not place.is_file():
        raise ModelError(f"--adapter-config {place} does not exist. Pass the adapter_config.json that PEFT saved.")
    return place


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
