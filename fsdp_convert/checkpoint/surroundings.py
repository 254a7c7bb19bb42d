"""The folders in and beside a step: which belong to its model, and what the others hold that goes unused."""

from collections.abc import Collection

from fsdp_convert.checkpoint.file_names import MODEL_FOLDER, SIDE_FOLDERS, is_scratch, is_secondary
from fsdp_convert.checkpoint.layouts.folder import find_layouts, is_export, loose_files
from fsdp_convert.checkpoint.layouts.tree import Model, Standing, is_trainers_name, is_within, parents_within, relative
from fsdp_convert.checkpoint.records import Records, has_model_config
from fsdp_convert.checkpoint.steps.names import progress_of
from fsdp_convert.checkpoint.steps.step import Step
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place

_MAX_NEIGHBOURS = 16  # each costs a request in a bucket
_CHECKPOINTS_FOLDERS = ("checkpoint", "checkpoints")  # a run folder of this name lies in the run's output folder


def _step_folder(step: Step) -> Place:
    return step.place.parent if step.place.is_file() or MODEL_FOLDER.fullmatch(step.place.name) else step.place


def _own_folders(step: Step, model: Model) -> list[Place]:
    """The model's folder, and those around it up to the step's."""
    folder = model.layout.folder
    return [folder, *parents_within(folder, _step_folder(step))]


def _side_folders(folder: Place) -> list[Place]:
    return [folder / name for name in SIDE_FOLDERS if name in folder.entries]


def _neighbours(folder: Place, step: Place) -> list[Place]:
    """The folders beside a step or a run, less the run's other steps and this tool's outputs."""
    names = [
        name
        for name in folder.folders()
        if not (is_scratch(name) or name.startswith(".") or is_within(step, folder / name))
        and progress_of(name) in (None, progress_of(step.name))
    ]
    names.sort(key=lambda name: not is_trainers_name(name))
    near = [folder / name for name in names[:_MAX_NEIGHBOURS] if "conversion.json" not in (folder / name).entries]
    # A second model can have a run of its own, as in `ema/step_10`.
    inner = [place / step.name for place in near if is_trainers_name(place.name) and step.name in place.entries]
    inner += [side for place in near if not find_layouts(place) for side in _side_folders(place)]
    return [*near, *inner[:_MAX_NEIGHBOURS]] if progress_of(step.name) else near


def _adapter_folder(step: Step, own: list[Place]) -> Place | None:
    """Trainers export the adapter to a folder beside the shards, as verl does to `lora_adapter/`."""
    holders = [folder for folder in step.folders if "adapter_config.json" in folder.entries and folder not in own]
    sharded = [other.place for other in step.models if other.place not in own and not is_export(other.place)]
    holders = [folder for folder in holders if not any(is_within(folder, other) for other in sharded)]
    return holders[0] if len(holders) == 1 and not is_secondary(holders[0].name) else None


def find_records(step: Step, model: Model) -> Records:
    """Only places that trainers are known to use count as the model's own. Any other may hold another model's files."""
    folder = _step_folder(step)
    own = [place for owner in _own_folders(step, model) for place in (owner, *_side_folders(owner))]
    run = folder.parent if progress_of(folder.name) else None
    around = [folder.parent, *([run.parent] if run and run.name in _CHECKPOINTS_FOLDERS else [])]
    shared = [run, *(place for outer in around for place in _side_folders(outer))] if run else []
    beside = [place for outer in around for place in (outer, *_neighbours(outer, folder))]
    others = [place for place in dict.fromkeys([*step.folders, *beside]) if place not in (*own, *shared)]
    is_main = model == step.models[0] if step.models else True
    adapter = _adapter_folder(step, own) if is_main else None
    return Records(tuple(dict.fromkeys(own)), run, tuple(shared), tuple(others), is_main, adapter)


def own_files(step: Step, model: Model) -> list[str]:
    """The files that can show the model's trainer, by their paths from each of the model's own folders."""
    owners = _own_folders(step, model)
    foreign = [other.place for other in step.models if other.place not in owners and other.standing != Standing.COPY]
    folders = [folder for folder in step.folders if not any(is_within(folder, other) for other in foreign)]
    return [
        relative(folder / name, owner)
        for owner in owners
        for folder in dict.fromkeys([owner, *folders])
        if is_within(folder, owner)
        for name in folder.files()
    ]


def note_unused(step: Step, records: Records, adapters: list[str], given: Collection[Place], notes: Notes) -> None:
    """Name the configs and models in and beside a step that the conversion does not use.

    `adapters` are the names of the checkpoint's adapters, and `given` the paths that the user passed in options.
    """
    folder, used = _step_folder(step), records.readable_config_folder()
    if used and used not in records.folders:
        notes.add(
            "note", "run-config", f"the step has no config of its own, so the run's is used: {used / 'config.json'}"
        )
    offered = [model.place for model in step.models if model.standing is not Standing.COPY]
    passed = {place.path for place in given} | {place.parent.path for place in given if place.is_file()}
    others = [place for place in records.others if place.path not in passed]
    others = [place for place in others if not any(is_within(place, model) for model in offered if model != folder)]
    models = [place for place in others if not is_within(place, folder) and find_layouts(place)]
    plain = [place for place in (*records.side_folders(), *others) if place not in models]

    configs = [place for place in plain if place != used and has_model_config(place)]
    for place in configs:
        is_likely_ours = used is None and is_within(place, folder)
        text = f"{place / 'config.json'} is not used. If it is the trained model's config, copy it to {folder}"
        notes.add("warning" if is_likely_ours else "note", "unused-config", text)
    if (folder / "config.json").is_file() and not has_model_config(folder):
        notes.add(
            "note",
            "unused-config",
            f"{folder / 'config.json'} is not the config of a transformers model, and is not used",
        )

    taken = {records.adapter_config(name) for name in (None, *adapters)}
    files = [place / "adapter_config.json" for place in plain if "adapter_config.json" in place.entries]
    if files := [file for file in files if file not in taken]:
        notes.add(
            "note",
            "unused-adapter-config",
            f"{some(files)}: used only for an adapter of the folder's name, or with --adapter-config",
        )

    # Outside a run, the neighbours are simply other models, unless their names say more.
    models = [place for place in models if records.run_folder or is_secondary(place.name)]
    if run := records.run_folder:
        models += [run / name for name in loose_files(run) if not progress_of(name) and run.path not in passed]
    if models:
        notes.add("note", "other-weights", f"other weights beside the checkpoint are not converted: {some(models)}")
