"""What trainers write beside the weights: the step, the loss, configs, and the name of the base."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from fsdp_convert.checkpoint.formats.damage import parsing, read_json
from fsdp_convert.checkpoint.steps.trainer_state import trainer_state
from fsdp_convert.checkpoint.trainers import TRAINERS
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.store import Place

_MAX_TEXT_BYTES = 1 << 20  # of a card or a trainer's YAML file; a larger one is not searched for a base
_TRAINING_ARGUMENTS = {"learning_rate", "lr", "output_dir", "batch_size", "optimizer"}


class NamedBase(NamedTuple):
    name: str
    place: Place  # the file that names it


@dataclass(frozen=True)
class Records:
    """The folders in and around one checkpoint, sorted by whether their files can be taken for its own."""

    folders: tuple[Place, ...]  # the checkpoint's own folders, nearest first
    run_folder: Place | None
    shared: tuple[Place, ...] = ()  # the folders that hold files for all of the run's steps, nearest first
    others: tuple[Place, ...] = ()  # folders of other models, or of unknown purpose
    is_main_model: bool = True  # the run's config and card describe only its main model
    adapter_folder: Place | None = None  # the one folder within the step that holds an adapter's config

    def side_folders(self) -> list[Place]:
        """The folders whose tokenizer or chat template is the checkpoint's own, nearest first."""
        return [*self.folders, *self.shared]

    def other_folders(self) -> list[Place]:
        """The other folders in and beside the step. Side files in these are named, and never used."""
        return list(self.others)

    def _files(self, name: str, in_run_folder: bool) -> Iterator[Place]:
        folders = self.side_folders() if in_run_folder else self.folders
        return (folder / name for folder in folders if name.partition("/")[0] in folder.entries)

    def find(self, name: str, *, in_run_folder: bool = False) -> Place | None:
        return next((place for place in self._files(name, in_run_folder) if place.is_file()), None)

    def json(self, name: str, *, in_run_folder: bool = False) -> dict[str, Any]:
        place = self.find(name, in_run_folder=in_run_folder)
        return read_json(place) if place else {}

    def config_folder(self) -> Place | None:
        """The folder of the model's config. A damaged one is an error in the checkpoint, and passed over outside it."""
        own = (place.parent for place in self._files("config.json", False) if _describes_model(read_json(place)))
        return next(own, None) or self.readable_config_folder()

    def readable_config_folder(self) -> Place | None:
        return next(filter(has_model_config, self.side_folders() if self.is_main_model else self.folders), None)

    def trainer_state(self) -> dict[str, Any]:
        place = self.find("trainer_state.json")
        return trainer_state(place.parent) if place else {}

    def last_loss(self) -> float | None:
        history = self.trainer_state().get("log_history")
        entries = history if isinstance(history, list) else []
        losses = [entry.get("loss") for entry in entries if isinstance(entry, dict)]
        return next((float(loss) for loss in reversed(losses) if isinstance(loss, int | float)), None)

    def adapter_config(self, name: str | None) -> Place | None:
        """PEFT saves an adapter that is not called `default` in a folder of its name."""
        own = self.find(f"{name}/adapter_config.json", in_run_folder=True) if name else None
        nested = self.adapter_folder / "adapter_config.json" if self.adapter_folder else None
        return own or self.find("adapter_config.json") or nested or self.find("adapter_config.json", in_run_folder=True)

    def base_name(self) -> str | None:
        return named.name if (named := self.named_base()) else None

    def named_base(self) -> NamedBase | None:
        """The model that training started from, by the most reliable file that names it."""
        names = (NamedBase(name, place) for name, place in self._base_names() if isinstance(name, str) and name)
        return next(names, None)

    def _base_names(self) -> Iterator[tuple[object, Place]]:
        if place := self.find("base_model.txt", in_run_folder=self.is_main_model):
            with parsing(place):
                name = place.read().decode("utf-8-sig").strip()
            yield name, place
        for file, fields in (entry for trainer in TRAINERS for entry in trainer.base_fields):
            if place := self.find(file):
                yield _yaml_name(place, fields), place
        if place := self.adapter_config(None):
            yield read_json(place).get("base_model_name_or_path"), place
        if folder := self.config_folder():
            yield read_json(folder / "config.json").get("_name_or_path"), folder / "config.json"
        for place in self._files("README.md", self.is_main_model):
            bases = card_fields(place.parent).get("base_model")
            yield bases[0] if isinstance(bases, list) and len(bases) == 1 else bases, place


def _describes_model(config: dict[str, Any]) -> bool:
    """Trainers also save their own settings as config.json, and those can have a `model_type`."""
    if {"transformers_version", "architectures"} & config.keys() or not _TRAINING_ARGUMENTS & config.keys():
        return "model_type" in config or "_diffusers_version" in config
    return False


def has_model_config(folder: Place) -> bool:
    """Whether a folder has a readable config.json of transformers or diffusers."""
    with suppress(CheckpointError):
        return (folder / "config.json").is_file() and _describes_model(read_json(folder / "config.json"))
    return False


def _yaml_name(place: Place, fields: str) -> str | None:
    """The values of dotted fields, such as `org.id/model.name`, joined as the fields are."""
    parts = []
    with suppress(CheckpointError), parsing(place):
        document: Any = yaml.safe_load(place.read()) if place.size <= _MAX_TEXT_BYTES else None
        for field in fields.split("/"):
            value = document
            for key in field.split("."):
                value = value[key]
            parts.append(value)
        return "/".join(parts)
    return None


def card_fields(folder: Place) -> dict[str, Any]:
    """The front matter of a folder's model card, or nothing if it has none that can be read."""
    from huggingface_hub import RepoCard

    readme = folder / "README.md"
    with suppress(CheckpointError), parsing(readme):
        text = readme.read().decode("utf-8-sig", "replace") if readme.size <= _MAX_TEXT_BYTES else ""
        if text.lstrip().startswith("---"):  # RepoCard logs a warning about a card without front matter
            return dict(RepoCard(text).data.to_dict())
    return {}
