"""The `Skeleton`: the exact model that was trained, and the lazy tensor behind each of its names."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fsdp_convert.checkpoint.base import Base
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.transformers.blueprint import Blueprint, Model, named_class
from fsdp_convert.libraries.transformers.config import adopt_own_config
from fsdp_convert.libraries.transformers.conversions import Placed
from fsdp_convert.libraries.transformers.ties import settle_ties
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton import accounting
from fsdp_convert.skeleton.fit import Fit, fit_class
from fsdp_convert.skeleton.lora.settings import task_class
from fsdp_convert.skeleton.sizes import correct_sizes
from fsdp_convert.tensors.lazy import Lazy

if TYPE_CHECKING:
    from fsdp_convert.skeleton.lora.adapter import Adapter


@dataclass(frozen=True)
class Skeleton:
    blueprint: Blueprint
    base: Base
    from_base: Placed
    prefix: str  # of the model's keys in the checkpoint
    weights: dict[str, Lazy]  # by names in memory; tied names share one object
    adapter: "Adapter | None"  # one that is not merged into `weights`
    carried: dict[str, Lazy]  # for the weight files, though the class does not load them
    extras: dict[str, Lazy]  # trained, but no part of the model
    unused: dict[str, str]
    is_resized: bool

    @property
    def model(self) -> Model:
        return self.blueprint.shared()

    @property
    def assembly(self) -> Assembly:
        if self.adapter is None:
            return Assembly(self.blueprint, self.weights)
        return Assembly(self.blueprint, self.weights, self.adapter.config, self.adapter.tensors)

    def require_frozen_weights(self, purpose: str) -> None:
        """Raise unless all the weights beneath the adapter are known."""
        if self.adapter is None or not self.adapter.lost:
            return
        if self.base.is_quantized:
            raise ModelError(
                f"{self.base.name} is quantised, and {purpose} needs full-precision weights. Pass the unquantised "
                "model as --base (a QLoRA adapter merges into that), and quantise the result afterwards."
            )
        if not self.base.tensors:
            raise ModelError(
                f"{purpose.capitalize()} needs the base's weights, which the checkpoint does not hold, and "
                f"{self.base.fault or f'{self.base.name} has none that can be read here.'} Pass the model that the "
                "adapter was trained on as --base."
            )
        raise ModelError(
            f"{purpose.capitalize()} needs {some(self.adapter.lost)}, which neither the "
            f"checkpoint nor {self.base.name} "
            "holds in the trained shape. Pass as --base the model exactly as it was when the adapter was added."
        )

    def with_merged(self, weights: dict[str, Lazy], notes: Notes) -> "Skeleton":
        blueprint, weights = settle_ties(self.blueprint, weights, notes)
        if self.carried:
            notes.add("note", f"carried over, though the class does not load them: {some(self.carried, 2)}")
        unused = {key: reason for key, reason in self.unused.items() if not reason.startswith("a frozen weight")}
        return replace(self, blueprint=blueprint, weights=weights, adapter=None, unused=unused)


def base_blueprint(base: Base, trust_remote_code: bool) -> Blueprint:
    config = {key: value for key, value in base.config.items() if key != "quantization_config"}
    origin = base.name if base.hub else str(base.folder.local or base.name)
    return Blueprint(config, "", origin, base.hub.commit if base.hub else None, trust_remote_code)


def _fit(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Fit:
    blueprint, own = base_blueprint(base, options.trust_remote_code), {}
    if (folder := checkpoint.records.config_folder()) and not base.is_own_config:
        own = {key: value for key, value in read_json(folder / "config.json").items() if key != "quantization_config"}
        blueprint = adopt_own_config(blueprint, own, notes)
    blueprint.parse()
    family, ending = blueprint.family(), task_class(checkpoint, options)
    hinted = [name for name in family if ending and name.endswith(ending)]
    named = [name for config in (own, base.config) if (name := named_class(config))]
    classes = [options.model_class] if options.model_class else list(dict.fromkeys([*hinted, *named, *family]))
    fit = fit_class(checkpoint, blueprint, base, classes)
    name = fit.blueprint.class_name
    if named_class(base.config) not in (name, None):
        notes.add("correction", f"architectures {named_class(base.config)} -> {name}")
    if rivals := [rival for rival in fit.rivals if not rival.endswith("ForMultipleChoice")]:
        notes.add("warning", f"the tensors fit {some(rivals)} as well as {name}; --model-class chooses")
    if fit.other_models and checkpoint.select is None:
        notes.add("note", f"took the main model; --select takes {some(fit.other_models.values())}")
    return fit


def build_skeleton(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Skeleton:
    fit = correct_sizes(_fit(checkpoint, base, options, notes), notes)
    blueprint, adapter, unused = fit.blueprint, None, accounting.unused_tensors(fit, checkpoint)
    if base.fault:
        notes.add("warning", f"the base's weights are not consulted for names and dtypes: {base.fault}")
    if fit.is_peft:
        from fsdp_convert.skeleton.lora.adapter import recover_adapter  # peft takes long to import

        adapter = recover_adapter(fit, checkpoint, options, notes)
        weights, strays, unused = adapter.weights, adapter.strays, adapter.unused | unused
    else:
        if base.is_quantized:
            notes.add("correction", "quantization_config is dropped, since the checkpoint's weights are not quantised")
        blueprint, weights = settle_ties(blueprint, accounting.full_weights(fit, checkpoint, notes), notes)
        strays = fit.strays
    carried = accounting.carried_tensors(fit, strays, Notes() if adapter else notes)
    adapters_own = set(adapter.tensors.values()) if adapter else set()
    outside = {key: tensor for key, tensor in fit.outside.items() if tensor not in adapters_own}
    extras = accounting.extra_tensors(
        fit, {name: t for name, t in strays.items() if name not in carried}, outside, notes
    )
    configs = (fit.model.config, base_blueprint(base, options.trust_remote_code).parse())
    vocabularies = {getattr(config.get_text_config(), "vocab_size", None) for config in configs}
    return Skeleton(
        blueprint, base, fit.from_base, fit.prefix, weights, adapter, carried, extras, unused, len(vocabularies) > 1
    )
