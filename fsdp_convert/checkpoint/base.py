"""The model that training started from, as a local folder or a Hub repo."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.checkpoint.layouts import pretrained_weights
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.storage.hub import HubStore, looks_like_path
from fsdp_convert.storage.remote import is_url, open_place
from fsdp_convert.storage.store import LocalStore, Place, Store
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import leaves

_LICENCE_FIELDS = ("license", "license_name", "license_link")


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


def unquantised(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != "quantization_config"}


def named_class(config: dict[str, Any]) -> str | None:
    """A config that was saved from a live FSDP2 model names a subclass that exists nowhere."""
    names = config.get("architectures") or [config.get("_class_name")]
    return str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names[0] else None


@dataclass
class Base:
    folder: Place
    name: str
    is_own_config: bool = False  # the checkpoint's own config stands in for a base that is not known
    fault: str | None = None  # why its weights cannot be read

    @classmethod
    def absent(cls, checkpoint: Checkpoint) -> "Base":
        """For `--raw`, which consults no base."""
        return cls(checkpoint.place, checkpoint.name, is_own_config=True)

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            is_adapter = (self.folder / "adapter_config.json").is_file()
            advice = "It is an adapter: pass the model that it adapts" if is_adapter else "Pass a transformers model"
            raise ModelError(f"The base {self.folder} has no config.json. {advice} as --base, or use --raw.")
        return read_json(self.folder / "config.json")

    @property
    def hub(self) -> HubStore | None:
        return self.folder.store if isinstance(self.folder.store, HubStore) else None

    @property
    def origin(self) -> str:
        """What a library's `from_pretrained` would be given."""
        return self.name if self.hub else str(self.folder.local or self.name)

    @property
    def plain_config(self) -> dict[str, Any]:
        return unquantised(self.config)

    @property
    def named_class(self) -> str | None:
        return named_class(self.config)

    @property
    def is_quantized(self) -> bool:
        return bool(self.config.get("quantization_config"))

    @property
    def _weight_files(self) -> set[str]:
        return {leaf.extent(0).storage.place.path for leaf in leaves(self.tensors.values()) if leaf.numel}

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        """Its weights under their names on disk. Only the files' headers are read."""
        layout = None if self.is_own_config or self.is_quantized else next(pretrained_weights(self.folder), None)
        if layout is None and self.hub and self.hub.offline and not self.is_quantized:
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
    def is_downloaded(self) -> bool:
        """Whether its weights can be read whole without fetching them from the Hub."""
        return self.hub is None or all((self.folder / name).local for name in self._weight_files)

    def fetch(self, tensors: Iterable[Lazy]) -> None:
        """Download the weight files, if most of their data is about to be read. A little is read by ranges."""
        if self.hub:
            own = set(self.tensors.values())
            needed = {node for tensor in tensors for node in tensor.nodes() if node in own}
            if 2 * sum(node.nbytes for node in needed) > sum(node.nbytes for node in own):
                self.hub.download_weights()

    def describe(self) -> dict[str, Any]:
        """What may be published about it, which a local path may not."""
        card = self.hub.card if self.hub and self.hub.card else self._card()
        return {
            "name": self.name if self.hub else self.folder.name,
            "id": self.name if self.hub else None,
            "revision": self.hub.commit if self.hub else None,
            **{key: card[key] for key in _LICENCE_FIELDS if isinstance(card.get(key), str | list)},
        }

    def _card(self) -> dict[str, Any]:
        readme = self.folder / "README.md"
        text = readme.read().decode("utf-8-sig", "replace") if readme.is_file() else ""
        front = re.match(r"---\s*\n(.*?)\n---", text, re.DOTALL)
        try:
            card = yaml.safe_load(front[1]) if front else None
        except yaml.YAMLError:
            return {}
        return card if isinstance(card, dict) else {}


class Bases:
    """Opens each base once, however many steps are converted."""

    def __init__(self, local: Store) -> None:
        self.local = local
        self._opened: dict[tuple[str, str | None], Base] = {}

    def open(self, name: StrPath, revision: str | None) -> Base:
        key = (os.fspath(name), revision)
        if key not in self._opened:
            folder = open_repo(name, revision, self.local)
            label = key[0] if isinstance(folder.store, HubStore) or is_url(key[0]) else folder.path
            base = Base(folder, label)
            _ = base.config  # refuses a folder that is no model
            self._opened[key] = base
        return self._opened[key]

    def find(self, checkpoint: Checkpoint, options: SourceOptions, notes: Notes) -> Base:
        if options.base is not None:
            return self.open(options.base, options.base_revision)
        name, own = checkpoint.records.base_name(), checkpoint.records.config_folder()
        if name is None and options.adapter_config:
            name = read_json(open_config(options.adapter_config, self.local)).get("base_model_name_or_path")
        failure = ""
        if name:
            try:
                base = self.open(self._nearby(name, checkpoint.place), options.base_revision)
                notes.add("note", f"the base is {base.name}, as the checkpoint records")
                return base
            except ModelError as error:
                failure = f" The base that it names cannot be opened: {error}"
        if own:
            if failure:
                notes.add("warning", f"the checkpoint's own config is used.{failure}")
            return Base(own, checkpoint.name, is_own_config=True)
        raise ModelError(
            f"{checkpoint.place} holds no config, so the model cannot be rebuilt from it alone.{failure} Pass --base "
            "with the model that training started from (a Hub id or a folder), or --raw to consolidate the tensors "
            "under their own names."
        )

    def _nearby(self, name: str, place: Place) -> str:
        """A relative path was relative to where training ran, which is usually above the checkpoint."""
        for _ in range(4 if place.local else 0):
            place = place.parent
            if (place / name / "config.json").is_file():
                return (place / name).path
        return name


def saved_adapter_config(checkpoint: Checkpoint, options: SourceOptions) -> dict[str, Any]:
    """The one that --adapter-config names, or else the checkpoint's own, or else nothing."""
    given = options.adapter_config
    place = open_config(given, LocalStore()) if given else checkpoint.records.adapter_config(options.adapter_name)
    return read_json(place) if place else {}


def open_config(path: StrPath, local: Store) -> Place:
    place = open_place(os.fspath(path), local)
    place = place / "adapter_config.json" if place.entries else place
    if not place.is_file():
        raise ModelError(f"--adapter-config {place} does not exist. Pass the adapter_config.json that PEFT saved.")
    return place
