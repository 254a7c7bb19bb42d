"""A converted folder, read back from its files as a loader would read it."""

from dataclasses import dataclass, replace

from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.checkpoint.layouts import find_layouts
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.transformers.blueprint import named_class
from fsdp_convert.libraries.transformers.conversions import load_as_saved, shapes_of
from fsdp_convert.libraries.transformers.ties import alias_groups, with_aliases
from fsdp_convert.skeleton.fit import stale_names
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy


@dataclass(frozen=True)
class Output:
    folder: Place
    assembly: Assembly
    faults: list[str]  # in names and shapes
    converted: list[str]  # the tensors whose form on disk is not their form in memory


def read_tensors(folder: Place) -> dict[str, Lazy]:
    if not (layouts := find_layouts(folder)):
        raise VerificationError(f"{folder} holds no weights. Pass the folder that the conversion wrote.")
    return layouts[0].read().tensors


def is_adapter(folder: Place) -> bool:
    return (folder / "adapter_config.json").is_file()


def read_output(folder: Place, skeleton: Skeleton) -> Output:
    tensors = read_tensors(folder)
    if is_adapter(folder):
        return _read_adapter(folder, tensors, skeleton)
    own = folder / "config.json"
    config = read_json(own) if own.is_file() else skeleton.blueprint.config
    blueprint = replace(
        skeleton.blueprint, config=config, class_name=named_class(config) or skeleton.blueprint.class_name
    )
    model = blueprint.shared()
    placed, expected = load_as_saved(model, tensors), shapes_of(model)
    weights = with_aliases(placed.tensors, alias_groups(model, config))
    optional = set(model._keys_to_ignore_on_save or ()) | (shapes_of(skeleton.model).keys() - skeleton.weights.keys())
    strays = placed.unplaced.keys() - stale_names(model, placed.unplaced) - skeleton.base.tensors.keys()
    faults = [f"{name} is missing" for name in expected if name not in weights and name not in optional]
    faults += [f"{name} has no place in {blueprint.class_name}" for name in sorted(strays)]
    faults += [
        f"{name} is {list(tensor.shape)}, not {list(expected[name])}"
        for name, tensor in weights.items()
        if name in expected and tensor.shape != expected[name]
    ]
    unsaved = {name: tensor for name, tensor in skeleton.weights.items() if name in optional}
    return Output(folder, Assembly(blueprint, unsaved | weights), faults, list(placed.converted_from))


def _read_adapter(folder: Place, tensors: dict[str, Lazy], skeleton: Skeleton) -> Output:
    from fsdp_convert.libraries.peft.model import load_adapter, wrap

    config, known = read_json(folder / "adapter_config.json"), skeleton.adapter
    # PEFT saves spare copies of a resized module, and ignores them when it loads.
    spare = {key for key in tensors if {"modules_to_save", "original_module"} & set(key.split("."))}
    tensors = {key: tensor for key, tensor in tensors.items() if key not in spare or (known and key in known.tensors)}
    model = known.model if known and known.config == config else wrap(skeleton.blueprint.build(), config)
    faults = load_adapter(model, tensors).faults()
    return Output(folder, Assembly(skeleton.blueprint, skeleton.weights, config, tensors), faults, [])
