"""The model that training started from: its config and its weights."""

import os
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fsdp_convert.checkpoint.adapters import PEFT_CONFIG, PEFT_WEIGHTS, read_adapter_config
from fsdp_convert.checkpoint.checkpoint import Checkpoint, open_checkpoint
from fsdp_convert.checkpoint.file_names import MODEL_STEMS, PRETRAINED_FILE
from fsdp_convert.checkpoint.layouts import Layout, pretrained_weights, read_files
from fsdp_convert.checkpoint.lora_settings import open_config
from fsdp_convert.checkpoint.quantisation import Weights, dequantise, unquantised
from fsdp_convert.checkpoint.sidecars import card_fields
from fsdp_convert.checkpoint.steps import Step
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.storage.hub import HubStore, looks_like_path
from fsdp_convert.storage.remote import is_url, open_place
from fsdp_convert.storage.store import Place, Store
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import leaves

_LICENCE_FIELDS = ("license", "license_name", "license_link")
_MAX_SUBFOLDERS = 32


def named_class(config: dict[str, Any]) -> str | None:
    """A config that was saved from a live FSDP2 model names a subclass that exists nowhere."""
    names = config.get("architectures") or [config.get("_class_name")]
    return str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names[0] else None


def weight_layout(folder: Place) -> Layout | None:
    """The files that a loader reads by default, or else those of one variant, such as `model.fp16.safetensors`."""
    if layout := next(pretrained_weights(folder), None):
        return layout
    variants: dict[tuple[bool, str, str], list[Place]] = {}
    for match in filter(None, map(PRETRAINED_FILE.fullmatch, folder.files())):
        if match["variant"] and match["stem"] in MODEL_STEMS and not match["index"]:
            form = (match["suffix"] == "bin", match["variant"], match["stem"])
            variants.setdefault(form, []).append(folder / match[0])
    return Layout("0", folder, partial(read_files, variants[min(variants)]), is_pretrained=True) if variants else None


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
        layout = weight_layout(self.folder)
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


def saved_adapter_config(checkpoint: Checkpoint, options: SourceOptions) -> dict[str, Any]:
    """The one that --adapter-config names, or else the checkpoint's own, or else nothing."""
    given = options.adapter_config
    place = open_config(given) if given else checkpoint.sidecars.adapter_config(options.adapter_name)
    return read_adapter_config(place) if place else {}
