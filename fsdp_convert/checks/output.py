"""A converted folder, read back as the library's loader would read it, and the checks of its names and configs."""

from dataclasses import dataclass, field, replace

from fsdp_convert.checkpoint.adapters import (
    DIFFUSERS_LORA,
    adapter_config_in,
    from_diffusers_lora,
    read_adapter_config,
)
from fsdp_convert.checkpoint.layouts import pretrained_weights, read_files
from fsdp_convert.checkpoint.quantisation import Quantised, dequantise, unquantised
from fsdp_convert.checkpoint.training_state import is_activation_scale
from fsdp_convert.errors import VerificationError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.libraries.architecture import Architecture, ModelSpec
from fsdp_convert.libraries.differences import brief, model_differences, scale_changes
from fsdp_convert.libraries.state import KeyMatch, LoadResult, with_aliases
from fsdp_convert.messages import some
from fsdp_convert.reports import Check, Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.compare import Change
from fsdp_convert.tensors.lazy import Lazy

_FORMS = (".safetensors", ".safetensors.index.json", ".bin", ".bin.index.json")


@dataclass(frozen=True)
class WrittenModel:
    folder: Place
    spec: ModelSpec
    faults: list[str]  # in names and shapes
    converted: dict[str, Lazy]  # the tensors whose form on disk is not their form in memory, as if none were quantised
    quantised: dict[str, Quantised] = field(default_factory=dict)  # by their plain names on disk
    exact: dict[str, Lazy] = field(default_factory=dict)  # what each of those must be a rounding of
    coded: set[str] = field(default_factory=set)  # the names in memory that they make up

    def comparable(self, skeleton: Skeleton) -> tuple[dict[str, Lazy], dict[str, Lazy], dict[str, Lazy]]:
        """Its weights, the expected ones and the base's. Codes can be judged only in the blocks that the files have."""
        base = with_aliases(skeleton.from_base.tensors, skeleton.architecture.declared_ties)
        written, expected, base = (
            {name: tensor for name, tensor in side.items() if name not in self.coded}
            for side in (self.spec.weights, skeleton.weights, base)
        )
        for key, exact in self.exact.items():
            stored = self.quantised[key]
            written[key], expected[key] = stored.decoded, stored.laid_out(exact)
            if key in skeleton.base.tensors and skeleton.base.folder != self.folder:  # it stands in for an unknown base
                base[key] = stored.laid_out(skeleton.base.tensors[key])
        return written, expected, base


def _loaded_file(folder: Place, stems: tuple[str, ...]) -> Place:
    """Shards and other files in the folder do not count, since no loader would read them."""
    names = [stem + form for form in _FORMS for stem in stems]
    if name := next((name for name in names if (folder / name).is_file()), None):
        return folder / name
    raise VerificationError(
        f"{folder} holds no weights that a loader would read ({some(names, 1)}). "
        "Pass the folder that the conversion wrote."
    )


def read_tensors(folder: Place, architecture: Architecture) -> dict[str, Lazy]:
    return _read_weights(folder, architecture)[0]


def _read_weights(folder: Place, architecture: Architecture) -> tuple[dict[str, Lazy], dict[str, Quantised]]:
    """The tensors that a plain model would store, and those of them that are quantised.

    Codes that cannot be dequantised stay as they are, and so fail the comparison with a model's weights.
    """
    _loaded_file(folder, architecture.loaded_stems)
    stored, own = next(pretrained_weights(folder)).read().tensors, folder / "config.json"
    quantised = dequantise(stored, read_json(own), folder).quantised if own.is_file() else {}
    parts = {part for each in quantised.values() for part in each.parts}
    plain = {name: tensor for name, tensor in stored.items() if name not in parts}
    return plain | {name: each.weight for name, each in quantised.items()}, quantised


def is_adapter(folder: Place) -> bool:
    return adapter_config_in(folder) is not None


def read_output(folder: Place, skeleton: Skeleton) -> WrittenModel:
    output = _read_adapter(folder, skeleton) if is_adapter(folder) else _read_model(folder, skeleton)
    chain = skeleton.architecture.chain
    if chain and "modules.json" in chain.files:  # without its modules, the library would silently pool in another way
        wanted = ["modules.json", *(path for path in chain.files if "/" in path)]
        output.faults.extend(f"{path} is missing" for path in wanted if not (folder / path).is_file())
    return output


def _read_model(folder: Place, skeleton: Skeleton) -> WrittenModel:
    architecture, own = skeleton.architecture, folder / "config.json"
    tensors, quantised = _read_weights(folder, architecture)
    if own.is_file():
        architecture = architecture.as_saved(unquantised(read_json(own)))
    loaded = architecture.match_saved(tensors)
    weights, unmatched = with_aliases(loaded.tensors, architecture.ties), loaded.unmatched
    optional = architecture.never_saved | (skeleton.architecture.shapes.keys() - skeleton.weights.keys())
    ignored = architecture.computed(unmatched) | skeleton.base.tensors.keys()
    if quantised:
        ignored |= {*skeleton.base.weights.stored, *filter(is_activation_scale, unmatched)}
    faults = KeyMatch(unmatched | weights, architecture.shapes, optional, ignored).faults()
    unsaved = {name: tensor for name, tensor in skeleton.weights.items() if name in optional}
    converted = {name: weights[name] for name in loaded.converted_from}
    output = WrittenModel(folder, ModelSpec(architecture, unsaved | weights), faults, converted)
    return _with_quantised(output, quantised, tensors, loaded, skeleton) if quantised else output


def _with_quantised(
    output: WrittenModel,
    quantised: dict[str, Quantised],
    tensors: dict[str, Lazy],
    loaded: LoadResult,
    skeleton: Skeleton,
) -> WrittenModel:
    """Arrange the expected weights as the files do, to find the exact values of each quantised tensor."""
    architecture, expected = output.spec.architecture, skeleton.weights
    fitting = {
        name: expected[name]
        for name, t in loaded.tensors.items()
        if name in expected and t.shape == expected[name].shape
    }
    exact = {
        key: tensor
        for key, tensor in architecture.name_for_disk(fitting, loaded).items()
        if key in quantised and tensor.shape == quantised[key].weight.shape
    }
    keys_of = {name: [key] for name, key in loaded.renamed_from.items()} | loaded.converted_from
    coded = {name for name, keys in keys_of.items() if all(key in exact for key in keys)}
    unrounded = architecture.match_saved(tensors | exact).tensors if output.converted else {}
    converted = {name: unrounded[name] for name in output.converted}
    return replace(output, converted=converted, quantised=quantised, exact=exact, coded=coded)


def _read_adapter(folder: Place, skeleton: Skeleton) -> WrittenModel:
    """It runs on the base that the user will load, even where training's frozen weights were others."""
    from fsdp_convert.libraries.peft.model import load_adapter, wrap

    known, architecture, place = skeleton.adapter, skeleton.architecture, adapter_config_in(folder)
    assert place is not None
    config = read_adapter_config(place)
    if place.name == DIFFUSERS_LORA:
        tensors = from_diffusers_lora(read_files([place]).tensors, architecture.lora_prefix)
        if known and not config:  # without a config, diffusers takes alpha to be the rank
            config = known.config | {"lora_alpha": known.config["r"]}
    else:
        tensors = read_files([_loaded_file(folder, ("adapter_model",))]).tensors
    # PEFT saves spare copies of a resized module, and ignores them when it loads.
    spare = {key for key in tensors if {"modules_to_save", "original_module"} & set(key.split("."))}
    tensors = {key: tensor for key, tensor in tensors.items() if key not in spare or (known and key in known.tensors)}
    model = known.model if known and known.config == config else wrap(architecture.build(), config)
    base = with_aliases(skeleton.from_base.tensors, architecture.ties)
    weights = skeleton.weights | {name: base[name] for name in (known.changed if known else ())}
    return WrittenModel(
        folder, ModelSpec(architecture, weights, config, tensors), load_adapter(model, tensors).faults(), {}
    )


def check_names(output: WrittenModel) -> Check:
    _refuse(output, output.faults)
    return Check("tensors", "passed", "names, shapes and finite values")


def check_round_trip(output: WrittenModel, skeleton: Skeleton) -> None:
    """transformers' tables are trusted to reverse their own conversions only as far as a sample bears it out."""
    faults = []
    for name, written in output.converted.items():
        source = skeleton.weights.get(name)
        if source and written.numel and not all(_agree(written, source, box) for box in _samples(written)):
            faults.append(f"{name} changes on its way to disk and back")
    _refuse(output, faults)


def _refuse(output: WrittenModel, faults: list[str]) -> None:
    if faults:
        raise VerificationError(
            f"{output.folder} would not load as the trained model: {some(faults, 6)}. "
            "--raw consolidates the checkpoint under its own names."
        )


def _samples(tensor: Lazy) -> list[Box]:
    sizes = tuple(min(size, 64) if dim == len(tensor.shape) - 1 else 1 for dim, size in enumerate(tensor.shape))
    return [Box(tuple((full - size) * step // 3 for full, size in zip(tensor.shape, sizes)), sizes) for step in (1, 3)]


def _agree(written: Lazy, source: Lazy, box: Box) -> bool:
    change = Change()
    change.add(source.read(box, written.dtype), written.read(box))
    return change.relative is not None and change.relative < 0.01  # a merge's last bit depends on the block's shape


def config_changes(written: ModelSpec, trained: ModelSpec) -> list[str]:
    changes = model_differences(written.architecture.parsed_config, trained.architecture.parsed_config)
    return [f"{name} is {brief(found)} in place of {brief(wanted)}" for name, (found, wanted) in changes.items()]


def check_configs(written: ModelSpec, trained: ModelSpec, notes: Notes) -> None:
    """An adapter's scale must be the trained one. Other changes can be deliberate, such as a longer context."""
    if written.adapter_config and trained.adapter_config:
        for name, (found, wanted) in scale_changes(written.adapter_config, trained.adapter_config).items():
            raise VerificationError(
                f"The output's adapter_config.json has {name} {found}, but the adapter was trained with {wanted}. "
                "Correct that field, or convert again."
            )
    if changes := config_changes(written, trained):
        notes.add(
            "warning", "config-differs", f"the output's config is not the one that was trained with: {some(changes)}"
        )
