"""The adapter in a checkpoint: its config, the tensors of its file, and the weights beneath it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, UNNAMED, Parts, lora_part, plain_name
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import trained_names
from fsdp_convert.errors import ModelError
from fsdp_convert.findings import Notes
from fsdp_convert.options import SourceOptions
from fsdp_convert.skeleton.accounting import check_shapes, refuse_flat
from fsdp_convert.skeleton.adapter_settings import Settings, choose_adapter, find_settings
from fsdp_convert.skeleton.blueprint import Model
from fsdp_convert.skeleton.conversions import Renamer, shapes_of
from fsdp_convert.skeleton.fit import Fit
from fsdp_convert.skeleton.frozen import QUANTIZATION_STATE, changed_names, packed_names
from fsdp_convert.skeleton.lora_config import inferred_configs, rank_of, whole_modules
from fsdp_convert.skeleton.peft_model import copied_names, frozen_keys, load_adapter, wrap
from fsdp_convert.skeleton.ties import embedding_names, with_aliases
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.wording import some

_CHANGES_BASE = re.compile(r"pissa.*|olora|loftq|corda|astra|lora_ga")
_TOKENS = "token_adapter.trainable_tokens_delta"


@dataclass
class Adapter:
    name: str  # as it was called in training
    config: dict[str, Any]
    tensors: dict[str, Lazy]  # as its file names them
    model: Model  # PEFT's, on the meta device
    weights: dict[str, Lazy]  # the model beneath it, as far as the checkpoint and the base hold it
    lost: list[str]  # the parameters beneath it that neither holds
    guessed_alpha: float | None
    needs_initialiser: bool  # the weights beneath it are right only once its initialiser has changed them
    strays: dict[str, Lazy]
    unused: dict[str, str]


def unknown_alpha(consequence: str) -> ModelError:
    return ModelError(
        f"The adapter's lora_alpha is not stored in the checkpoint, and {consequence}. Pass --lora-alpha with the "
        "value from the training script, or --adapter-config. (fsdp_convert.SaveConfigCallback stores it.)"
    )


class _Recovery:
    def __init__(self, fit: Fit, checkpoint: Checkpoint, options: SourceOptions, notes: Notes) -> None:
        self.fit, self.notes, self.shapes = fit, notes, shapes_of(fit.model)
        trained = trained_names(checkpoint)
        self.trained = None if trained is None else [name.rpartition(PEFT_PREFIX)[2] for name in trained]
        self.key, self.name = choose_adapter(sorted(fit.sorted.lora), self.trained, options.adapter_name, notes)
        self.settings = find_settings(checkpoint, self.name, options, notes)
        self.is_lora = (self.settings.config or {}).get("peft_type", "LORA") == "LORA"
        self.rename = Renamer(fit.model)
        self.modules = self._modules()
        self.packed, self.frozen_fate = packed_names(fit), "a frozen weight, as in the base"
        self.copies = self._in_memory(fit.sorted.copies.get(UNNAMED, {}) | fit.sorted.copies.get(self.name, {}))
        only_copied = self._in_memory(
            {n: t for c in fit.sorted.copies.values() for n, t in c.items() if n not in fit.sorted.plain}
        )
        self.held = {n: t for n, t in fit.placed.tensors.items() if n not in self.packed and n not in only_copied}
        check_shapes(fit, checkpoint, self.held | self.copies)
        covered = with_aliases(fit.placed.tensors, fit.groups)
        self.holds_base = all(name in covered for name, _ in fit.model.named_parameters())
        self.strays = {name: t for name, t in fit.strays.items() if not QUANTIZATION_STATE.fullmatch(name)}

    def _in_memory(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        named = ((key if key in self.shapes else self.rename(key)[0], tensor) for key, tensor in tensors.items())
        return {name: tensor for name, tensor in named if name in self.shapes}

    def _modules(self) -> dict[str, Parts]:
        """The adapted modules, under today's names where an older transformers called them otherwise."""
        modules, known = {}, {name for name, _ in self.fit.model.named_modules(remove_duplicate=False)}
        for module, parts in self.fit.sorted.lora.get(self.key, {}).items():
            flat = [
                part
                for part, t in parts.items()
                if not t.numel or (len(t.shape) < 2 and part.endswith(("weight", "_A", "_B")))
            ]
            refuse_flat([f"{module}.{part}" for part in flat], {f"{module}.{part}": parts[part] for part in flat})
            if plain_name(module) not in known:
                name, pattern = self.rename(f"{module}.weight")
                if name not in self.shapes:
                    raise ModelError(
                        f"The checkpoint adapts {module}, which {self.fit.blueprint.class_name} from "
                        f"{self.fit.base.name} does not have. Pass the model that the adapter was trained on as --base."
                    )
                module = module if pattern else name.removesuffix(".weight")
            halves = sum(part.removesuffix(".weight").endswith(("_A", "_B")) for part in parts)
            if halves != 2 and parts.keys() != {_TOKENS}:
                raise ModelError(
                    f"The adapter on {module} is incomplete: only {some(parts)} was saved. Use another step."
                )
            modules[module] = parts
        return modules

    def trained_weights(self) -> set[str]:
        """The held tensors that must travel with the adapter, because the base does not have their values."""
        if not self.holds_base:
            return set(self.held)
        fit, base = self.fit, with_aliases(self.fit.from_base.tensors, self.fit.groups)
        new = {name for name, t in self.held.items() if base and (name not in base or base[name].shape != t.shape)}
        if not base and fit.blueprint.config.get("vocab_size") != fit.base.config.get("vocab_size"):
            new = set(embedding_names(fit.model)) & self.held.keys()  # type: ignore[assignment]
        trained = {plain_name(name) for name in self.trained or []} & self.held.keys()
        changed, sampled = changed_names(fit, {n: t for n, t in self.held.items() if n not in new | trained})
        mode = (self.settings.config or {}).get("bias", "none")
        if self.trained is None and (mode != "none" or (changed and all(name.endswith("bias") for name in changed))):
            biases = {name for name in self.held if name.endswith("bias")}
            adapted = {name for name in biases if name.removesuffix(".bias") in self.modules}
            trained = adapted if mode != "all" and set(changed) <= adapted else biases
        if changed := [name for name in changed if name not in trained]:
            self.frozen_fate = "a frozen weight that differs from the base's"
            self.notes.add(
                "warning",
                f"the frozen weights in the checkpoint differ from those of {fit.base.name} ({len(changed)} of "
                f"{sampled} sampled, such as {changed[0]}). --merge uses the checkpoint's; the adapter alone "
                "works only on the model that it was trained on, which is not this base",
            )
        return new | trained

    def configs(self, travelling: set[str]) -> Iterator[dict[str, Any]]:
        settings, model = self.settings, self.fit.model
        layers = {module: parts for module, parts in self.modules.items() if parts.keys() != {_TOKENS}}
        if settings.config is not None:
            yield settings.config
            if self.modules.keys() != self.fit.sorted.lora.get(self.key, {}).keys() and layers:  # old module names
                yield settings.config | {
                    "target_modules": next(inferred_configs(model, layers, set(), set()))["target_modules"]
                }
            return
        if not layers or any(_TOKENS in parts for parts in self.modules.values()):
            what = "trainable tokens, whose ids are not stored" if self.modules else "a PEFT method other than LoRA"
            raise ModelError(
                f"The checkpoint holds {what} ({some(self.fit.tensors, 2)}). Pass --adapter-config with the "
                "adapter_config.json of the training run (`peft_config.save_pretrained(folder)` writes one)."
            )
        copied = self._copied_modules(travelling)
        loose = {name for name in travelling if not any(name.startswith(f"{module}.") for module in copied)}
        for config in inferred_configs(model, layers, copied, {name for name in loose if name.endswith("bias")}):
            yield config | {"lora_alpha": settings.alpha or 2 * config["r"]}

    def _copied_modules(self, travelling: set[str]) -> set[str]:
        """Trainer's keys do not mark `modules_to_save`. The optimizer's do, and a module saved whole implies it."""
        marked = {name.partition(".modules_to_save.")[0] for name in self.trained or [] if ".modules_to_save." in name}
        names = {name for name in self.shapes if any(name.startswith(f"{module}.") for module in marked)}
        names = (names & (self.held | self.copies).keys()) | self.copies.keys()
        if self.trained is None and not self.holds_base:
            embeddings = {name for name in embedding_names(self.fit.model) if name in travelling}
            resized = self.fit.blueprint.config.get("vocab_size") != self.fit.base.config.get("vocab_size")
            names |= travelling - (embeddings if resized and len(embeddings) == 2 else set())
        return whole_modules(self.fit.model, names, [plain_name(module) for module in self.modules])

    def file_tensors(self, model: Model, travelling: set[str]) -> dict[str, Lazy]:
        tensors = {
            f"{PEFT_PREFIX}{module}.{part}": t for module, parts in self.modules.items() for part, t in parts.items()
        }
        if not self.is_lora:
            own = (key for key in self.fit.tensors if plain_name(key) in self.strays and not lora_part(key))
            tensors |= {
                PEFT_PREFIX + re.sub(rf"\.{re.escape(self.name)}(?=\.|$)", "", key): self.fit.tensors[key]
                for key in own
            }
        copied, keys, trained = copied_names(model), frozen_keys(model), self.held | self.copies
        tensors |= {PEFT_PREFIX + name: trained[name] for name in [*copied, *self.copies] if name in trained}
        # A head that is tied to a replaced embedding keeps the original, which the base lacks if it was resized.
        held = with_aliases(
            {name: self.held[name] for name in travelling if name not in copied or name in self.copies}, self.fit.groups
        )
        base = with_aliases(self.fit.from_base.tensors, self.fit.groups)
        for name, tensor in held.items():
            if name not in copied and (name in travelling or (name in base and base[name].shape != tensor.shape)):
                tensors[keys[name]] = tensor
        return tensors

    def contradiction(self, config: dict[str, Any], faults: list[str]) -> ModelError:
        if self.settings.config is None:
            return ModelError(
                f"The adapter does not fit {self.fit.blueprint.class_name} from {self.fit.base.name}: "
                f"{'; '.join(faults)}. Pass the model that it was trained on as --base, or its --adapter-config."
            )
        layers = {module: parts for module, parts in self.modules.items() if "lora_A.weight" in parts}
        ranks, ends = (
            sorted(set(map(rank_of, layers.values()))),
            sorted({name.rpartition(".")[2] for name in self.modules}),
        )
        stored = f", and the checkpoint has r={some(ranks)} on {some(ends, 8)}" if layers else ""
        return ModelError(
            f"{self.settings.origin} contradicts the checkpoint: it has r={config.get('r')} on "
            f"{config.get('target_modules')}{stored}; {'; '.join(faults)}. Pass the config of this run as "
            "--adapter-config, and check --base."
        )


def recover_adapter(fit: Fit, checkpoint: Checkpoint, options: SourceOptions, notes: Notes) -> Adapter:
    recovery = _Recovery(fit, checkpoint, options, notes)
    travelling, failure = recovery.trained_weights(), None
    for config in recovery.configs(travelling):
        try:
            model = wrap(fit.blueprint.build(), config)
            tensors = recovery.file_tensors(model, travelling)
            faults = load_adapter(model, tensors).faults()
        except ModelError as error:
            faults = [str(error).partition(". Check")[0]]
        if not faults:
            break
        failure = failure or recovery.contradiction(config, faults)
    else:
        assert failure is not None
        raise failure
    guessed = _report_settings(recovery, config)
    copied, shapes = set(copied_names(model)), recovery.shapes
    own = {name: t for name, t in recovery.held.items() if name not in copied or name in recovery.copies}
    base = {name: t for name, t in fit.from_base.tensors.items() if t.shape == shapes[name]}
    weights = with_aliases(base, fit.groups) | with_aliases(own, fit.groups)
    lost = [
        name
        for name, _ in fit.model.named_parameters(remove_duplicate=False)
        if name not in weights and name not in copied
    ]
    _report_base(recovery, lost)
    changes_base = bool(_CHANGES_BASE.fullmatch(str(config.get("init_lora_weights")).lower()))
    written, unused = set(tensors.values()), {}
    for key, tensor in fit.tensors.items():
        if tensor not in written and plain_name(key) not in recovery.strays:
            part = lora_part(key)
            unused[fit.prefix + key] = f"part of the adapter {part[0]}" if part else recovery.frozen_fate
    return Adapter(
        name=recovery.name,
        config=config
        | {"base_model_name_or_path": None if fit.base.is_own_config else fit.base.name, "inference_mode": True},
        tensors=tensors,
        model=model,
        weights=weights,
        lost=lost,
        guessed_alpha=guessed,
        needs_initialiser=changes_base and (not recovery.holds_base or bool(recovery.packed)),
        strays=recovery.strays if recovery.is_lora else {},
        unused=unused,
    )


def _report_settings(recovery: _Recovery, config: dict[str, Any]) -> float | None:
    settings: Settings = recovery.settings
    if settings.rank not in (None, config.get("r")):
        raise ModelError(
            f"{settings.origin} says r={settings.rank}, but the checkpoint's adapter has r={config['r']}. "
            "Pass the config of this run as --adapter-config."
        )
    if settings.config is None:
        recovery.notes.add(
            "assumption",
            "plain LoRA: the shards cannot show rsLoRA, alpha_pattern or a PiSSA-like start (--adapter-config can)",
        )
    if settings.alpha is not None or not recovery.is_lora:
        return None
    recovery.notes.add(
        "warning",
        f"lora_alpha is not stored in the checkpoint, so it is GUESSED as {config['lora_alpha']} (2 x r). The "
        'weights are exact, but a wrong alpha scales their effect wrongly. Correct "lora_alpha" in '
        "adapter_config.json, or pass --lora-alpha; fsdp_convert.SaveConfigCallback stores it in future runs",
    )
    return float(config["lora_alpha"])


def _report_base(recovery: _Recovery, lost: list[str]) -> None:
    fit, notes = recovery.fit, recovery.notes
    if recovery.packed:
        notes.add("note", "the frozen weights in the checkpoint are quantised (QLoRA), so the base's are used")
    if not recovery.holds_base or not fit.base.tensors:
        notes.add(
            "assumption",
            f"{fit.base.name} is the model that the adapter was trained on (after SFT, not the pretrained one); "
            "it could not be checked, as "
            f"{'the base has no' if recovery.holds_base else 'the checkpoint has no frozen'} weights",
        )
    if lost and fit.base.tensors:
        notes.add(
            "warning",
            f"{some(lost)} were new or resized for training, but frozen and not saved. Loading the adapter "
            "makes them up at random again",
        )
