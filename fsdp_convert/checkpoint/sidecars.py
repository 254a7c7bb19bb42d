"""The sidecar files that trainers write beside the weights: the step, the loss, configs, and the name of the base."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from typing import Any, NamedTuple

from fsdp_convert.checkpoint.file_names import MODEL_FOLDER, SIDE_FOLDERS, is_secondary, position_of
from fsdp_convert.checkpoint.layouts import is_export
from fsdp_convert.checkpoint.models import Model, Priority
from fsdp_convert.checkpoint.steps import Step, trainer_state
from fsdp_convert.checkpoint.trainers import TRAINERS
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import parsing, read_json, read_json_or_nothing, read_yaml
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_MAX_CARD_BYTES = 1 << 20  # a larger one is not searched for a base
_CHECKPOINTS_FOLDERS = ("checkpoint", "checkpoints")  # a run folder of this name lies in the run's output folder
_TRAINING_ARGUMENTS = {"learning_rate", "lr", "output_dir", "batch_size", "optimizer"}


class NamedBase(NamedTuple):
    name: str
    place: Place  # the file that names it


@dataclass(frozen=True)
class Sidecars:
    """The folders in and around one checkpoint, sorted by whether their files can be taken for its own."""

    folders: tuple[Place, ...]  # the checkpoint's own folders, nearest first
    run_folder: Place | None
    shared: tuple[Place, ...] = ()  # the folders that hold files for all of the run's steps, nearest first
    others: tuple[Place, ...] = ()  # the step's other folders, whose sidecar files are named and never used
    is_main_model: bool = True  # the run's config and card describe only its main model
    adapter_folder: Place | None = None  # the one folder within the step that holds an adapter's config

    def side_folders(self) -> list[Place]:
        """The folders whose tokenizer or chat template is the checkpoint's own, nearest first."""
        return [*self.folders, *self.shared]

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

    @cached_property
    def trainer_state(self) -> dict[str, Any]:
        place = self.find("trainer_state.json")
        return trainer_state(place.parent) if place else {}

    def log_history(self) -> list[dict[str, Any]]:
        history = self.trainer_state.get("log_history")
        return [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []

    def last_loss(self) -> float | None:
        losses = (entry.get("loss") for entry in reversed(self.log_history()))
        return next((float(loss) for loss in losses if isinstance(loss, int | float)), None)

    def adapter_config(self, name: str | None) -> Place | None:
        """PEFT saves an adapter that is not called `default` in a folder of its name."""
        own = self.find(f"{name}/adapter_config.json", in_run_folder=True) if name else None
        nested = self.adapter_folder / "adapter_config.json" if self.adapter_folder else None
        return own or self.find("adapter_config.json") or nested or self.find("adapter_config.json", in_run_folder=True)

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


def find_sidecars(step: Step, model: Model) -> Sidecars:
    """Only places that trainers are known to use count as the model's own. Any other may hold another model's files."""
    folder = _step_folder(step)
    own = [place for owner in model_folders(step, model) for place in (owner, *_side_folders(owner))]
    run = folder.parent if position_of(folder.name) else None
    shared = [run, *_side_folders(run)] if run else []
    if run and run.name in _CHECKPOINTS_FOLDERS:
        shared += _side_folders(run.parent)
    others = [place for place in step.folders if place not in own]
    is_main = model == step.models[0] if step.models else True
    adapter = _adapter_folder(step, own, others) if is_main else None
    return Sidecars(tuple(dict.fromkeys(own)), run, tuple(shared), tuple(others), is_main, adapter)


def model_folders(step: Step, model: Model) -> list[Place]:
    """The model's folder, and those around it up to the step's."""
    return [model.layout.folder, *model.layout.folder.parents_up_to(_step_folder(step))]


def _step_folder(step: Step) -> Place:
    return step.place.parent if step.place.is_file() or MODEL_FOLDER.fullmatch(step.place.name) else step.place


def _side_folders(folder: Place) -> list[Place]:
    return [folder / name for name in SIDE_FOLDERS if name in folder.entries]


def _adapter_folder(step: Step, own: list[Place], others: list[Place]) -> Place | None:
    """Trainers export the adapter to a folder beside the shards, as verl does to `lora_adapter/`."""
    sharded = [other.place for other in step.models if other.place not in own and not is_export(other.place)]
    holders = [folder for folder in others if "adapter_config.json" in folder.entries]
    holders = [folder for folder in holders if not any(map(folder.is_within, sharded))]
    return holders[0] if len(holders) == 1 and not is_secondary(holders[0].name) else None


def note_unused(step: Step, sidecars: Sidecars, adapters: list[str], given: Collection[Place], notes: Notes) -> None:
    """Say whose config is used, and name the configs in a step that are not.

    `adapters` are the names of the checkpoint's adapters, and `given` the paths that the user passed in options.
    """
    folder, used = _step_folder(step), sidecars.readable_config_folder()
    if used and used not in sidecars.folders:
        notes.add("note", "run-config", f"the step has no config of its own, so {used / 'config.json'} is used")

    passed = {place.parent.path if place.is_file() else place.path for place in given}
    models = [model.place for model in step.models if model.priority is not Priority.COPY and model.place != folder]
    others = [place for place in sidecars.others if place.path not in passed and not any(map(place.is_within, models))]
    taken = {sidecars.adapter_config(name) for name in (None, *adapters)}
    for place in [*sidecars.side_folders(), *others]:
        if place != used and has_model_config(place):
            text = f"{place / 'config.json'} is not used. If it is the trained model's config, copy it to {folder}"
            notes.add("warning" if used is None and place.is_within(folder) else "note", "unused-config", text)
        if (file := place / "adapter_config.json").is_file() and file not in taken:
            text = f"{file} is used only for an adapter of the folder's name, or with --adapter-config"
            notes.add("note", "unused-adapter-config", text)


def _describes_model(config: dict[str, Any]) -> bool:
    """Trainers also save their own settings as config.json, and those can have a `model_type`."""
    if {"transformers_version", "architectures"} & config.keys() or not _TRAINING_ARGUMENTS & config.keys():
        return "model_type" in config or "_diffusers_version" in config
    return False


def has_model_config(folder: Place) -> bool:
    """Whether a folder has a readable config.json of transformers or diffusers."""
    return _describes_model(read_json_or_nothing(folder / "config.json"))


def _yaml_name(place: Place, fields: str) -> str | None:
    """The values of dotted fields, such as `org.id/model.name`, joined as the fields are."""
    with suppress(CheckpointError), parsing(place):
        document: Any = read_yaml(place)
        return "/".join(reduce(getitem, field.split("."), document) for field in fields.split("/"))
    return None


def card_fields(folder: Place) -> dict[str, Any]:
    """The front matter of a folder's model card, or nothing if it has none that can be read."""
    from huggingface_hub import RepoCard

    readme = folder / "README.md"
    with suppress(CheckpointError), parsing(readme):
        text = readme.read().decode("utf-8-sig", "replace") if readme.size <= _MAX_CARD_BYTES else ""
        if text.lstrip().startswith("---"):  # RepoCard logs a warning about a card without front matter
            return dict(RepoCard(text).data.to_dict())
    return {}
