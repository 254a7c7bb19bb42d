"""What trainers write beside the weights: the step, the loss, configs, and the name of the base."""

from dataclasses import dataclass
from typing import Any

import yaml

from fsdp_convert.checkpoint.formats.contents import Contents
from fsdp_convert.checkpoint.formats.damage import parsing, read_json
from fsdp_convert.checkpoint.layouts import MODEL_FOLDER
from fsdp_convert.checkpoint.steps import step_number, trainer_state
from fsdp_convert.checkpoint.trainers import PYTORCH, TRANSFORMERS, Trainer, detect_trainer
from fsdp_convert.storage.store import Place


@dataclass(frozen=True)
class Records:
    folders: tuple[Place, ...]  # the checkpoint's own folders, nearest first
    run_folder: Place | None

    def find(self, name: str, *, in_run_folder: bool = False) -> Place | None:
        folders = [*self.folders, *([self.run_folder] if in_run_folder and self.run_folder else [])]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    def side_folders(self) -> list[Place]:
        """The folders whose tokenizer or chat template is the checkpoint's own, nearest first."""
        folders = [*self.folders, *([self.run_folder] if self.run_folder else [])]
        return [place for folder in folders for place in (folder, folder / "tokenizer")]

    def other_folders(self) -> list[Place]:
        """The other folders in and beside the step. Side files in these are named, and never used."""
        return []

    def json(self, name: str, *, in_run_folder: bool = False) -> dict[str, Any]:
        place = self.find(name, in_run_folder=in_run_folder)
        return read_json(place) if place else {}

    def config_folder(self) -> Place | None:
        """The folder of the checkpoint's own transformers config."""
        place = self.find("config.json")
        return place.parent if place and "model_type" in read_json(place) else None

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
        return own or self.find("adapter_config.json", in_run_folder=True)

    def base_name(self) -> str | None:
        if place := self.find("base_model.txt"):
            with parsing(place):
                return place.read().decode("utf-8-sig").strip() or None
        if place := self.find("train_params.yaml"):
            with parsing(place):
                return str(yaml.safe_load(place.read()).get("model_name") or "") or None
        adapter = self.adapter_config(None)
        name = read_json(adapter).get("base_model_name_or_path") if adapter else None
        name = name or self.json("config.json").get("_name_or_path")
        return name if isinstance(name, str) and name else None


def find_records(checkpoint: Place, model_folder: Place) -> Records:
    if MODEL_FOLDER.fullmatch(checkpoint.name):
        return Records((checkpoint.parent, checkpoint), None)
    folder = checkpoint.parent if checkpoint.is_file() else checkpoint
    folders = dict.fromkeys([model_folder, model_folder / "huggingface", folder])
    in_run = folder == checkpoint and step_number(folder.name) is not None
    return Records(tuple(folders), folder.parent if in_run else None)


def trainer_of(step_name: str, contents: Contents, records: Records) -> Trainer:
    files = [name for folder in records.folders for name in folder.files()]
    files += [
        f"{inner}/{name}"
        for folder in records.folders
        for inner in folder.folders()[:32]
        for name in (folder / inner).files()
    ]
    found = detect_trainer(step_name, files, [*contents.tensors, *contents.values])
    return found or (TRANSFORMERS if records.config_folder() else PYTORCH)
