"""The arguments of a training run, from the files in which trainers and experiment trackers leave them."""

import ast
import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from fsdp_convert.checkpoint.sidecars import Sidecars
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import parsing, read_json, read_yaml
from fsdp_convert.storage.store import LocalStore, Place

Json = dict[str, Any]

_TRACKER_DEPTH = 4  # trackers write to the working directory, and LLaMA-Factory's runs lie four folders below it


class LoggedArguments(NamedTuple):
    place: Place
    arguments: Json
    is_this_run: bool  # its place or its output_dir shows that


def logged_arguments(sidecars: Sidecars) -> Iterator[LoggedArguments]:
    """Nearest first. A file that cannot be parsed is passed over, since nothing says that it was the trainer's."""
    run = sidecars.run_folder
    output_folder = run or sidecars.folders[0]
    for folder in [*sidecars.folders, *filter(None, [run])]:
        for name in folder.files():
            for read in (read for pattern, read in _TRAINER_FILES if PurePosixPath(name).match(pattern)):
                with suppress(CheckpointError), parsing(folder / name):
                    arguments = read(folder / name)
                    is_saved_with_step = folder != run and read is read_json
                    is_this_run = is_saved_with_step or _names_folder(arguments, output_folder.name)
                    yield LoggedArguments(folder / name, arguments, is_this_run)
    if output_folder.local:
        yield from _tracked_arguments(output_folder.local.resolve())


def _names_folder(arguments: Json, name: str) -> bool:
    """For a file within the run's folder. That may have been moved since, so only its name has to fit."""
    return PurePosixPath(str(arguments.get("output_dir") or ".")).name in ("", name)


def _tracked_arguments(run: Path) -> Iterator[LoggedArguments]:
    """A tracker logs many runs in one place, so a log outside the run's folder has to name that folder exactly."""
    for folder in [run, *run.parents[:_TRACKER_DEPTH]]:
        for place, arguments in _tracker_logs(folder, "" if folder == run else run.name):
            if folder == run:
                yield LoggedArguments(place, arguments, _names_folder(arguments, run.name))
            elif os.path.realpath(folder / str(arguments.get("output_dir", ""))) == str(run):
                yield LoggedArguments(place, arguments, True)


def _tracker_logs(folder: Path, mention: str) -> Iterator[tuple[Place, Json]]:
    """A project can have thousands of logs, and YAML is slow to parse, so it must first be seen to have `mention`."""
    for pattern, read in _TRACKER_FILES:
        for path in sorted(folder.glob(pattern)):
            place = Place(LocalStore(), str(path))
            with suppress(CheckpointError), parsing(place):
                if path.suffix != ".yaml" or os.fsencode(mention) in path.read_bytes():
                    yield from ((place, arguments) for arguments in read(path))


def _read_wandb(path: Path) -> Iterator[Json]:
    config = yaml.safe_load(path.read_bytes())
    yield {name: entry.get("value") for name, entry in config.items() if isinstance(entry, dict)}


def _read_mlflow_folder(path: Path) -> Iterator[Json]:
    yield {file.name: _mlflow_value(file.read_text("utf-8")) for file in path.parent.iterdir() if file.is_file()}


def _read_mlflow_database(path: Path) -> Iterator[Json]:
    import sqlite3  # a Python that was built from source often lacks it

    runs: dict[str, Json] = {}
    query = "SELECT run_uuid, key, value FROM params WHERE run_uuid IN (SELECT run_uuid FROM params WHERE key = ?)"
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
        for run, name, value in database.execute(query, ["lora_alpha"]):
            runs.setdefault(run, {})[name] = _mlflow_value(value)
    yield from runs.values()


def _mlflow_value(text: str) -> Any:
    """MLflow keeps `str(value)` of each parameter."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


# In the step's folder or the run's.
_TRAINER_FILES: tuple[tuple[str, Callable[[Place], Json]], ...] = (
    ("args.json", read_json),  # ms-swift
    ("lora_train_meta.json", read_json),  # verl
    ("*.yaml", read_yaml),  # LLaMA-Factory's web UI writes training_args.yaml; users keep axolotl's and TRL's there
    ("*.yml", read_yaml),
)
# In the run's folder or above it, on a local disk.
_TRACKER_FILES: tuple[tuple[str, Callable[[Path], Iterator[Json]]], ...] = (
    ("wandb/*run-*/files/config.yaml", _read_wandb),
    (".wandb/*run-*/files/config.yaml", _read_wandb),
    ("mlruns/*/*/params/lora_alpha", _read_mlflow_folder),
    ("mlflow.db", _read_mlflow_database),
)
