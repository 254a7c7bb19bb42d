"""`Architecture`: what one model library knows about one model. The defaults suit a plain `nn.Module`."""

import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, TypeVar

import torch

from fsdp_convert.checkpoint.base import named_class
from fsdp_convert.checkpoint.training_state import is_unsaved_buffer
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.example_input import ExampleInput
from fsdp_convert.libraries.state import LoadResult, Ties, alias_groups, match_by_name, shapes_of
from fsdp_convert.reports import Notes
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.boxes import Shape
from fsdp_convert.tensors.lazy import Lazy

Json = dict[str, Any]
Own = TypeVar("Own", bound="Architecture")


@dataclass(frozen=True)
class ModuleChain:
    """The modules that run after a model and are saved beside it, such as sentence-transformers' pooling."""

    files: dict[str, Any]  # the JSON that describes them, by its path in the output
    folders: dict[str, str]  # of each module, by its name in the state dict
    is_own: bool  # the checkpoint describes them, and not the base
    assumed: str | None = None  # what they do, if no file describes them


@dataclass(frozen=True)
class Architecture(ABC):
    """A class and its config. It holds no weights, so it can be sent to any rank and built there."""

    config: Json  # the JSON that will be written
    class_name: str
    origin: str  # the base's id or folder, which also holds any remote code
    trust_remote_code: bool = False
    subfolder: str | None = None  # of `origin`, where the base's files lie
    is_in_pipeline: bool = False  # that subfolder is a part of a diffusers pipeline
    part: str | None = None  # the base config's key for this model, if that is one part of a composite model
    chain: ModuleChain | None = None
    is_named: bool = field(default=False, compare=False)  # a file or a flag names the class, so it is no guess

    library: ClassVar[str | None] = None  # for the model card, as the Hub spells it
    weights_stem: ClassVar[str] = "model"  # of the safetensors files that are written
    loaded_stems: ClassVar[tuple[str, ...]] = ("model", "pytorch_model")  # of the files that the loader looks for
    reads_text: ClassVar[bool] = False  # whether a tokenizer belongs beside the weights

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    # The model

    @abstractmethod
    def build(self, *, runnable: bool = False, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        """A new model with its parameters on the meta device. If `runnable`, its computed buffers are real."""

    @cached_property
    def module(self) -> torch.nn.Module:
        """The model on the meta device. Equal architectures share it, so it must not be changed."""
        return _shared_module(pickle.dumps(replace(self, is_named=False)))

    @property
    def settings(self) -> Any:
        """The config as the library parses it, with defaults filled in and fields as attributes."""
        return None

    @property
    def parsed_config(self) -> Json:
        """`settings` as JSON, in which defaults and older spellings no longer differ."""
        return self.config

    @property
    def text_settings(self) -> Any:
        """The part of `settings` that describes the language model."""
        return self.settings

    @property
    def vocabulary(self) -> int | None:
        return getattr(self.text_settings, "vocab_size", None)

    @property
    def upgrade_advice(self) -> str:
        """Sentences to add when tensors do not fit, if a later release of the library might place them."""
        return ""

    def as_saved(self: Own, config: Json) -> Own:
        """The architecture that the library's loader makes of a folder with this config."""
        return replace(self, config=config, class_name=named_class(config) or self.class_name)

    def as_base(self: Own, config: Json) -> Own:
        """This class with the base's config, or with its part of that."""
        inner = config.get(self.part) if self.part else None
        shared: Json = {key: config[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if key in config}
        if not isinstance(inner, dict):
            return self if self.part else self.as_saved(config)
        return replace(self, config={"model_type": self.config.get("model_type"), **shared, **inner})

    # Its tensors, by their names in memory

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Those of the state dict, in its order."""
        return shapes_of(self.module)

    @cached_property
    def parameters(self) -> dict[str, bool]:
        """Each parameter under all its tied names, and whether it is trainable."""
        return {name: value.requires_grad for name, value in self.module.named_parameters(remove_duplicate=False)}

    @cached_property
    def modules(self) -> set[str]:
        return {name for name, _ in self.module.named_modules(remove_duplicate=False)}

    @cached_property
    def buffers(self) -> set[str]:
        """Those that the state dict leaves out are included."""
        return {name for name, _ in self.module.named_buffers(remove_duplicate=False)}

    @cached_property
    def declared_ties(self) -> Ties:
        """The groups of names that the class makes share one tensor."""
        return alias_groups(self.module)

    @property
    def ties(self) -> Ties:
        """The declared ties, less those that the loader gives up when the files hold different values."""
        return self.declared_ties

    @property
    def embeddings(self) -> tuple[str | None, str | None]:
        """The names of the input embedding's weight and of the output head's."""
        return None, None

    @property
    def backbone(self) -> str | None:
        """The prefix of the model's tensors apart from its head, or None if the class has no head."""
        return None

    @property
    def never_saved(self) -> set[str]:
        """Tensors that the library leaves out of its files, and computes again when it loads."""
        return set()

    def may_be_absent(self, name: str) -> bool:
        """Whether the loader accepts files without this tensor."""
        return is_unsaved_buffer(name)

    def computed(self, names: Iterable[str]) -> set[str]:
        """Those of these tensors that the model computes for itself, and that its loader therefore ignores."""
        return {name for name in names if name in self.buffers or is_unsaved_buffer(name)}

    def stays_float32(self, name: str, dtype: torch.dtype) -> bool:
        """Whether the loader keeps this tensor in float32 when asked for `dtype`, since rounding would harm it."""
        return False

    # Between names on disk and names in memory

    def match_saved(self, tensors: dict[str, Lazy]) -> LoadResult:
        """Place the tensors of a saved model, as the library's loader does."""
        return match_by_name(tensors, self.shapes)

    def match_base(self, tensors: dict[str, Lazy]) -> LoadResult:
        """Place the base's tensors. A composite model keeps those of each part under some prefix."""
        if self.part is None:
            return self.match_saved(tensors)
        heads = dict.fromkeys(
            [f"{self.part.removesuffix('_config')}.", "", *(f"{key.partition('.')[0]}." for key in tensors)]
        )
        shares = ({key[len(head) :]: t for key, t in tensors.items() if key.startswith(head)} for head in heads)
        return max(map(self.match_saved, shares), key=lambda loaded: loaded.count_fitting(self.shapes))

    def match_state(self, tensors: dict[str, Lazy]) -> LoadResult:
        """Place the tensors of a live model's state dict, from this version of the library or an older one."""
        direct = match_by_name(tensors, self.shapes)
        if direct.count_fitting(self.shapes) in (len(tensors), len(self.shapes)):
            return direct

        def merit(loaded: LoadResult) -> tuple[int, ...]:
            return len(loaded.tensors), loaded.count_fitting(self.shapes), len(loaded.failures)

        return max(direct, self.match_saved(tensors), key=merit)

    def memory_name(self, key: str) -> tuple[str, bool]:
        """The name in memory of a tensor on disk, and whether its values are rearranged on the way."""
        return key, False

    def name_for_disk(self, tensors: dict[str, Lazy], base: LoadResult) -> dict[str, Lazy]:
        """Name and arrange tensors as the base's files do, or else as the library would save them."""
        return tensors

    def disk_names(self) -> set[str]:
        return set(self.shapes)

    # Corrections that a checkpoint's tensors prove

    def resized(self: Own, shapes: dict[str, Shape], notes: Notes) -> Own:
        """With the config corrected where training changed a size, such as the vocabulary's."""
        return self

    def untied(self: Own) -> Own | None:
        """With the head's tie turned off in the config, or None if that would change more than the tie."""
        return None

    # Its folder

    @property
    def has_diffusers_lora(self) -> bool:
        """Whether its adapters are loaded from diffusers' one file, and not from PEFT's two."""
        return self.is_in_pipeline and self.config.get("model_type") == "clip_text_model"  # pipelines adapt no other

    @property
    def lora_prefix(self) -> str | None:
        """What a pipeline's loader wants each name in that file to begin with. Its transformers all share one."""
        return re.sub(r"^transformer_\d+$", "transformer", str(self.subfolder)) if self.is_in_pipeline else None

    @abstractmethod
    def config_files(self, dtype: torch.dtype | None) -> dict[str, Json]:
        """The JSON files that describe the model, for weights that are mostly of `dtype`."""

    @abstractmethod
    def loading_lines(self, source: str, more: str = "", dtype: torch.dtype | None = None) -> list[str]:
        """Python that loads `model` from `source`, which is an expression. `more` adds keyword arguments."""

    # Running it

    def example_inputs(self, tokenizer_file: Place, text: str | None = None) -> ExampleInput | None:
        """A short input, from `text` if possible, or None if none is known. The `tokenizer.json` need not exist."""
        return None

    def image_inputs(self) -> list[ExampleInput]:
        """The inputs to try on a vision tower that the main input does not reach."""
        return []

    @property
    def generates(self) -> bool:
        return False

    @property
    def task_type(self) -> str | None:
        """PEFT's name for what the model does."""
        return None


@dataclass(frozen=True)
class Raw(Architecture):
    """The tensors of `--raw`, with no class behind them. Nothing tells its parameters from its buffers."""

    stored_shapes: dict[str, Shape] = field(default_factory=dict)

    def build(self, *, runnable: bool = False, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        raise ModelError("--raw builds no model. Pass --base in its place.")

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return self.stored_shapes

    @cached_property
    def parameters(self) -> dict[str, bool]:
        return {}

    @cached_property
    def buffers(self) -> set[str]:
        return set(self.shapes)

    @cached_property
    def declared_ties(self) -> Ties:
        return []

    def match_saved(self, tensors: dict[str, Lazy]) -> LoadResult:
        """Other tools consolidate the training state too, which harms no `load_state_dict`."""
        return LoadResult({name: tensor for name, tensor in tensors.items() if name in self.shapes})

    def config_files(self, dtype: torch.dtype | None) -> dict[str, Json]:
        return {}

    def loading_lines(self, source: str, more: str = "", dtype: torch.dtype | None = None) -> list[str]:
        return []


@dataclass(frozen=True)
class ModelSpec:
    """All that a running model needs, as data that can be sent to any rank."""

    architecture: Architecture
    weights: dict[str, Lazy]  # by names in memory; tied names share one object
    adapter_config: Json | None = None
    adapter_tensors: dict[str, Lazy] = field(default_factory=dict)  # as PEFT's file names them

    def build(self, dtype: torch.dtype = torch.float32) -> tuple[torch.nn.Module, dict[str, Lazy]]:
        """The model with its parameters on the meta device, and the tensor for each name of its state dict."""
        model = self.architecture.build(runnable=True, dtype=dtype)
        if self.adapter_config is None:
            return model, self.weights
        from fsdp_convert.libraries.peft.model import whole_state, wrap

        model = wrap(model, self.adapter_config)
        return model, whole_state(model, self.weights, self.adapter_tensors)

    def tensors(self) -> list[Lazy]:
        return [*self.weights.values(), *self.adapter_tensors.values()]


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside PEFT's wrapper, or the model itself."""
    get_inner = getattr(model, "get_base_model", None)
    inner: torch.nn.Module = get_inner() if get_inner else model
    return inner


@lru_cache(maxsize=16)
def _shared_module(pickled: bytes) -> torch.nn.Module:
    architecture: Architecture = pickle.loads(pickled)
    return architecture.build()
