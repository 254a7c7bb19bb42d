"""A transformers model as an `Architecture`."""

import json
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from fsdp_convert.checkpoint.base import named_class
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.architecture import Architecture, Json, Own
from fsdp_convert.libraries.building import building, check_limits, quietly
from fsdp_convert.libraries.example_input import ExampleInput
from fsdp_convert.libraries.releases import installed, may_need_newer, needs_newer
from fsdp_convert.libraries.state import LoadResult, Ties
from fsdp_convert.libraries.transformers import inputs as example
from fsdp_convert.libraries.transformers.config import (
    final_config,
    untied,
    with_floats,
    with_label_count,
    with_vocabulary,
)
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.dtypes import HALVES, dtype_name
from fsdp_convert.tensors.lazy import Lazy

# transformers 5 rewrote what `from_pretrained` and `save_pretrained` do.
if TYPE_CHECKING or installed("transformers") >= (5, 0):
    from fsdp_convert.libraries.transformers import loader_v5 as loader
else:
    from fsdp_convert.libraries.transformers import loader_v4 as loader

# For each task, the class that the `AutoModel` of that task builds for each model type.
AUTO_TABLES = [table for name, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL\w*_MAPPING_NAMES", name)]
_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}
_LATER_NAMES = {"lm_head.weight": "embed_out.weight"}  # GPT-NeoX's head in recent releases, and in older ones


def _unknown_type(origin: str, kind: object) -> ModelError:
    if not kind:
        return ModelError(
            f"The config of {origin} has no model_type. Check --base, or use --raw, which needs no model."
        )
    error = needs_newer("transformers", f"The config of {origin} has the unknown model_type {kind!r}")
    return ModelError(f"{error} Or use --raw, which needs no model.")


@lru_cache(maxsize=16)
def _auto_config_class(text: str) -> Any:
    """The class that `AutoConfig` chooses for this JSON, or None if it cannot read it. It takes only a file."""
    with tempfile.TemporaryDirectory(prefix="fsdp-convert-") as folder:
        Path(folder, "config.json").write_text(text, "utf-8")
        try:
            with quietly():
                return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
        except Exception:
            return None  # parsing it with the class of its model_type then tells what is wrong


@dataclass(frozen=True)
class TransformersModel(Architecture):
    revision: str | None = None  # of `origin`

    library = "transformers"
    reads_text = True

    @property
    def model(self) -> Any:
        """`module`, as the `PreTrainedModel` that it is."""
        return self.module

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

    @property
    def remote_classes(self) -> dict[str, str]:
        return {ref.rpartition(".")[2]: ref for key, ref in self.auto_map.items() if key.startswith("AutoModel")}

    def _remote(self, reference: str) -> Any:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return get_class_from_dynamic_module(reference, self.origin, revision=self.revision)

    @cached_property
    def _model_type(self) -> Any:
        """The type as which `AutoConfig` reads the config. Other fields can overrule its `model_type`."""
        kind = self.config.get("model_type")
        if kind not in transformers.CONFIG_MAPPING or "AutoConfig" in self.auto_map:
            return kind
        check_limits(self.config, self.origin)
        chosen = _auto_config_class(json.dumps(self.config))
        return kind if chosen in (None, transformers.CONFIG_MAPPING[kind]) else chosen.model_type

    def _config_class(self) -> Any:
        kind = self._model_type
        if own := self.auto_map.get("AutoConfig"):
            return self._remote(own)
        if kind in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[kind]
        # Older releases do not register the model types of a composite model's parts.
        named = getattr(transformers, self.class_name or named_class(self.config) or "", None)
        if getattr(found := getattr(named, "config_class", None), "model_type", "") != kind:
            raise _unknown_type(self.origin, kind)
        return found

    def _parse(self) -> Any:
        check_limits(self.config, self.origin)
        with building(self.class_name, self.origin):
            try:
                config_class, document = self._config_class(), with_floats(self.config)
                if self._model_type:
                    document["model_type"] = self._model_type
                return loader.parse_config(config_class, document)
            except (KeyError, ValueError) as error:
                if kind := self._unknown_part():
                    raise _unknown_type(self.origin, kind) from error
                raise

    def _unknown_part(self) -> str | None:
        """The model_type of a part of the config, if the config can be read without that type."""
        for key, part in with_floats(self.config).items():
            kind = part.pop("model_type", None) if isinstance(part, dict) else None
            if isinstance(kind, str) and kind not in transformers.CONFIG_MAPPING:
                with suppress(Exception):
                    loader.parse_config(self._config_class(), with_floats(self.config) | {key: part})
                    return kind
        return None

    @property
    def ignored_fields(self) -> list[str]:
        """Settings that this config spells in a way which the installed transformers does not read."""
        with building(self.class_name, self.origin):
            return loader.ignored_fields(self.settings, with_floats(self.config))

    @property
    def _built_class_name(self) -> str:
        """Where `AutoConfig` overrules the model type, `AutoModel` builds that type's class for the same task."""
        named, read = self.config.get("model_type"), self._model_type
        tables = (table for table in AUTO_TABLES if table.get(named) == self.class_name and read in table)
        return str(next((table[read] for table in tables), self.class_name))

    def model_class(self) -> Any:
        reference = self.remote_classes.get(self.class_name)
        found = self._remote(reference) if reference else getattr(transformers, self._built_class_name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise ModelError(
                f"transformers has no model class {self.class_name!r}. Check --model-class.{self.upgrade_advice}"
            )
        return found

    def build(self, *, runnable: bool = False, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        config = self._parse()
        config.name_or_path = self.origin
        with building(self.class_name, self.origin):
            model: torch.nn.Module = loader.build(self.model_class(), config, dtype, runnable)
        return model.eval()

    @cached_property
    def settings(self) -> Any:
        return self._parse()

    @property
    def parsed_config(self) -> Json:
        return dict(self.settings.to_dict())

    @property
    def text_settings(self) -> Any:
        return self.settings.get_text_config()

    @property
    def upgrade_advice(self) -> str:
        return may_need_newer("transformers")

    @cached_property
    def declared_ties(self) -> Ties:
        return loader.declared_ties(self.model)

    @cached_property
    def ties(self) -> Ties:
        """transformers 5 ties T5's head whatever the config says, and unties it when the files differ."""
        is_flat = self.text_settings is self.settings
        head = self.embeddings[1] if is_flat and self.config.get("tie_word_embeddings") is False else None
        groups = ([name for name in group if name != head] for group in self.declared_ties)
        return [group for group in groups if len(group) > 1]

    @cached_property
    def embeddings(self) -> tuple[str | None, str | None]:
        names = {id(module): name for name, module in reversed(list(self.model.named_modules(remove_duplicate=False)))}
        found = []
        for getter in (self.model.get_input_embeddings, self.model.get_output_embeddings):
            try:
                module = getter()
            except (NotImplementedError, AttributeError):
                module = None
            found.append(f"{names[id(module)]}.weight" if id(module) in names and hasattr(module, "weight") else None)
        return found[0], found[1]

    @property
    def backbone(self) -> str | None:
        return None if self.model.base_model is self.model else f"{self.model.base_model_prefix}."

    @property
    def never_saved(self) -> set[str]:
        return set(self.model._keys_to_ignore_on_save or ())

    def may_be_absent(self, name: str) -> bool:
        patterns = self.model._keys_to_ignore_on_load_missing or ()
        return super().may_be_absent(name) or any(re.search(pattern, name) for pattern in patterns)

    def stays_float32(self, name: str, dtype: torch.dtype) -> bool:
        patterns = list(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ()) if dtype in HALVES else []
        if dtype == torch.float16:
            patterns += self.model._keep_in_fp32_modules or ()
        return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)

    @cached_property
    def _renamer(self) -> loader.Renamer:
        return loader.Renamer(self.model)

    def match_saved(self, tensors: dict[str, Lazy]) -> LoadResult:
        return loader.load_as_saved(self.model, tensors)

    def match_state(self, tensors: dict[str, Lazy]) -> LoadResult:
        loaded = super().match_state(tensors)
        for key, name in _LATER_NAMES.items():
            if key in loaded.unmatched and name in self.shapes and name not in loaded.tensors:
                loaded.tensors[name], loaded.renamed_from[name] = loaded.unmatched.pop(key), key
        return loaded

    def memory_name(self, key: str) -> tuple[str, bool]:
        name, converter = self._renamer(key)
        return name, converter is not None

    def name_for_disk(self, tensors: dict[str, Lazy], base: LoadResult) -> dict[str, Lazy]:
        return loader.name_for_disk(self.model, tensors, base, self._has_other_head(tensors, base))

    def _has_other_head(self, tensors: dict[str, Lazy], base: LoadResult) -> bool:
        """True if the base was saved from a class with another head, so that its names have the wrong prefix."""
        prefix = f"{self.model.base_model_prefix}."
        is_headless = any(name == prefix + key for name, key in base.renamed_from.items())
        has_head = any(key == prefix + name for name, key in base.renamed_from.items())
        return has_head or (is_headless and any(name not in base.tensors for name in tensors))

    def disk_names(self) -> set[str]:
        return loader.default_disk_names(self.model)

    def resized(self: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
        return with_label_count(with_vocabulary(self, shapes, notes), shapes, notes)

    def untied(self: Own) -> Own | None:
        return untied(self)

    def config_files(self, dtype: torch.dtype | None) -> dict[str, Json]:
        return {"config.json": final_config(self, dtype)}

    def loading_lines(self, source: str, more: str = "", dtype: torch.dtype | None = None) -> list[str]:
        remote = [auto for auto, reference in self.auto_map.items() if reference.endswith(f".{self.class_name}")]
        reader, trust = (remote[0], ", trust_remote_code=True") if remote else (self._built_class_name, "")
        typed = f", {loader.DTYPE_KEYWORD}={dtype_name(dtype)!r}" if dtype else ""
        return [f"model = transformers.{reader}.from_pretrained({source}{more}{typed}{trust})"]

    def example_inputs(self, tokenizer_file: Place, text: str | None = None) -> ExampleInput:
        return example.example_inputs(self.model, tokenizer_file, text)

    def image_inputs(self) -> list[ExampleInput]:
        return example.image_inputs(self.model)

    @property
    def generates(self) -> bool:
        return bool(self.model.can_generate())

    @property
    def task_type(self) -> str | None:
        if task := next((task for end, task in _TASKS.items() if self.class_name.endswith(end)), None):
            return task
        if self.model.main_input_name != "input_ids":
            return None  # PEFT's task classes pass input_ids, which a speech or vision model does not take
        if self.generates:
            return "SEQ_2_SEQ_LM" if self.settings.is_encoder_decoder else "CAUSAL_LM"
        return "FEATURE_EXTRACTION" if self.backbone is None else None


def decayed_parameters(model: torch.nn.Module) -> set[str]:
    """Those to which Trainer applies weight decay."""
    from transformers import Trainer  # it takes seconds to import

    return set(Trainer.get_decay_parameter_names(None, model))
