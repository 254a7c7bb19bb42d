"""A model's class and config, from which it can be built without weights on any rank."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from fsdp_convert.errors import ConversionError, ModelError
from fsdp_convert.messages import cause

Model = Any  # a transformers.PreTrainedModel, or a peft.PeftModel around one
_LIKELIEST = ("CausalLM", "ConditionalGeneration", "SequenceClassification", "MaskedLM", "TokenClassification")


@contextmanager
def quietly() -> Iterator[None]:
    """Models are built on trial, and what transformers logs about them would only mislead."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


@dataclass(frozen=True)
class Blueprint:
    config: dict[str, Any]  # the JSON that will be written
    class_name: str
    origin: str  # the base's id or folder, which also holds any remote code
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def auto_map(self) -> dict[str, str]:
        """The repo's own classes, if they are the ones to use."""
        mapping = {key: value for key, value in self.config.get("auto_map", {}).items() if isinstance(value, str)}
        is_built_in = self.config.get("model_type") in transformers.CONFIG_MAPPING
        if "AutoConfig" in mapping and not (self.trust_remote_code or is_built_in):
            raise ModelError(
                f"{self.origin} defines its model in its own Python files, which would be run. "
                "Read them, then pass --trust-remote-code."
            )
        return mapping if self.trust_remote_code else {}

    def _remote(self, reference: str) -> Any:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return get_class_from_dynamic_module(reference, self.origin, revision=self.revision)

    def parse(self) -> Any:
        kind = self.config.get("model_type")
        if "AutoConfig" not in self.auto_map and kind not in transformers.CONFIG_MAPPING:
            raise ModelError(
                f"The config of {self.origin} has the model_type {kind!r}, which transformers "
                f"{transformers.__version__} does not know. Upgrade transformers, or use --raw."
            )
        with self._building():
            own = self.auto_map.get("AutoConfig")
            config_class = self._remote(own) if own else transformers.CONFIG_MAPPING[kind]
            document = copy.deepcopy(self.config)
            decode = getattr(config_class, "_decode_special_floats", lambda value: value)
            return config_class.from_dict(decode(document))

    @contextmanager
    def _building(self) -> Iterator[None]:
        try:
            with quietly():
                yield
        except ConversionError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self.class_name or 'The model'} cannot be built from the config of {self.origin} "
                f"({cause(error)}). Check --base and --model-class."
            ) from error

    def _remote_classes(self) -> dict[str, str]:
        return {ref.rpartition(".")[2]: ref for key, ref in self.auto_map.items() if key.startswith("AutoModel")}

    def model_class(self) -> Any:
        reference = self._remote_classes().get(self.class_name)
        found = self._remote(reference) if reference else getattr(transformers, self.class_name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise ModelError(f"transformers has no model class {self.class_name!r}. Check --model-class.")
        return found

    def family(self) -> list[str]:
        """The classes that can be built from this kind of config, the likeliest first."""
        names = list(self._remote_classes()) or _built_in_classes(self.config)
        rank = {end: place for place, end in enumerate(_LIKELIEST)}
        return sorted(dict.fromkeys(names), key=lambda name: rank.get(name.rpartition("For")[2], len(rank)))

    def with_class(self, name: str) -> "Blueprint":
        """A text-only class of a multimodal base takes the config's text part."""
        blueprint, config = replace(self, class_name=name), self.parse()
        with blueprint._building():
            wanted, text = blueprint.model_class().config_class, config.get_text_config()
        if wanted is type(text) and text is not config and isinstance(self.config.get("text_config"), dict):
            shared = {key: self.config[key] for key in ("tie_word_embeddings",) if key in self.config}
            return replace(blueprint, config={"model_type": text.model_type, **shared, **self.config["text_config"]})
        return blueprint

    def build(self, *, runnable: bool = False, dtype: torch.dtype = torch.float32) -> Model:
        """A new model with its parameters on the meta device. If `runnable`, its computed buffers are real."""
        config = self.parse()
        config.name_or_path = self.origin
        with self._building(), no_init_weights(), init_empty_weights(include_buffers=not runnable):
            model = self.model_class()._from_config(config, dtype=dtype)
        return model.eval()

    def shared(self) -> Model:
        """The meta model that all users of an equal blueprint share, and none may change."""
        return _shared(json.dumps(self.config), self.class_name, self.origin, self.revision, self.trust_remote_code)


def _built_in_classes(config: dict[str, Any]) -> list[str]:
    kind = config.get("model_type")
    names: list[str] = []
    for table, classes in vars(modeling_auto).items():
        if table.startswith("MODEL") and table.endswith("_MAPPING_NAMES"):
            found = classes.get(kind, ())
            names += [found] if isinstance(found, str) else found
    if any(name.endswith("ForMaskedLM") for name in names) and not config.get("is_decoder"):
        # An encoder's causal class has the tensors of its masked one, and only the config tells them apart.
        return [name for name in names if name != modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)]
    return names


@lru_cache(maxsize=16)
def _shared(config: str, *rest: Any) -> Model:
    return Blueprint(json.loads(config), *rest).build()


def named_class(config: dict[str, Any]) -> str | None:
    """A config saved from a live FSDP2 model names a subclass that exists nowhere."""
    names = config.get("architectures")
    return str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names else None
