"""Which model is the base: the one that --base gives, or else the one that the checkpoint names."""

import os
from typing import Any

from fsdp_convert.checkpoint.base.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.errors import ModelError
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import Notes
from fsdp_convert.storage.hub import HubStore, looks_like_path
from fsdp_convert.storage.remote import is_url, open_place
from fsdp_convert.storage.store import LocalStore, Place, Store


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
        key = (os.fspath(name), revision)
        if key not in self._opened:
            folder = open_repo(name, revision, self.local)
            label = key[0] if isinstance(folder.store, HubStore) or is_url(key[0]) else folder.path
            self._opened[key] = Base(folder, label)
        _ = self._opened[key].parts(subfolder)[0].config  # refuses a folder that is no model
        return self._opened[key]

    def find(self, checkpoint: Checkpoint, options: SourceOptions, notes: Notes) -> Base:
        if options.base is not None:
            return self.open(options.base, options.base_revision, options.subfolder)
        name, own = checkpoint.records.base_name(), checkpoint.records.config_folder()
        if name is None and options.adapter_config:
            name = read_json(open_config(options.adapter_config, self.local)).get("base_model_name_or_path")
        failure = ""
        if name:
            try:
                base = self.open(self._nearby(name, checkpoint.place), options.base_revision, options.subfolder)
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
            if any((place / name / file).is_file() for file in ("config.json", "model_index.json")):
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
