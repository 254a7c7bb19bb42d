"""Which model is the base: the one that --base gives, or else the one that the checkpoint names."""

import os
from contextlib import suppress
from typing import Any

from fsdp_convert.checkpoint.adapter_files import PEFT_CONFIG, adapter_config_in, read_adapter_config
from fsdp_convert.checkpoint.adapters import adapter_names
from fsdp_convert.checkpoint.base.base import Base
from fsdp_convert.checkpoint.base.identity import is_same_name, same_weights
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.sidecars import NamedBase
from fsdp_convert.errors import CheckpointError, ModelError
from fsdp_convert.options import SourceOptions, StrPath
from fsdp_convert.reports import NoteKind, Notes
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
        """The base that --base gives, else the one that the checkpoint names, else the checkpoint's own config."""
        if options.base is not None:
            base = self.open(options.base, options.base_revision, options.subfolder)
            with suppress(CheckpointError, OSError):  # --base is how users get past a damaged record
                if named := self._named(checkpoint, options):
                    self._compare(base, named, checkpoint, notes)
            return base
        named, own, failure = self._named(checkpoint, options), checkpoint.records.config_folder(), ""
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
        named = checkpoint.records.named_base()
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
        located, is_alike, verdict = self._nearby(name, checkpoint), is_same_name(base.name, name), None
        if Place(self.local, located).entries or (base.hub and not is_alike and not is_url(name)):
            with suppress(ModelError, CheckpointError):
                verdict = same_weights(base, self.open(located, None))
        return (is_alike or None) if verdict is None else verdict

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
    return read_adapter_config(place) if place else {}


def open_config(path: StrPath, local: Store) -> Place:
    place = open_place(os.fspath(path), local)
    place = (adapter_config_in(place) or place / PEFT_CONFIG) if place.entries else place
    if not place.is_file():
        raise ModelError(f"--adapter-config {place} does not exist. Pass the adapter_config.json that PEFT saved.")
    return place
