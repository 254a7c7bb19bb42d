"""A checkpoint and the truth about it, whether it was made in this run or is a stored fixture."""

import dataclasses
import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf
from safetensors.torch import load_file

from tests.training.versions import IN_FLOAT32

Tensors = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Case:
    """A folder that `case.json` describes. All tests share it: change only a `copy`."""

    folder: Path
    variant_name: str = ""

    @cached_property
    def facts(self) -> dict[str, Any]:
        return json.loads((self.folder / "case.json").read_text())

    @property
    def checkpoint(self) -> Path:
        """The path that a user would give."""
        return self.folder / self.facts["checkpoint"]

    @property
    def shards(self) -> Path:
        """The folder with the model's `.distcp` files."""
        inner = sorted(path for path in self.checkpoint.glob("pytorch_model*_0") if path.is_dir())
        return inner[0] if inner else self.checkpoint

    @property
    def base(self) -> Path:
        return self.folder / "base"

    @property
    def start(self) -> Path:
        """The model that training really started from, which in some cases is not `base`."""
        return self._existing("base_sft") or self.base

    @property
    def tokenizer(self) -> Path | None:
        """The tokenizer with added tokens, where there is one."""
        return self._existing("tokenizer")

    @property
    def world_size(self) -> int:
        return self.facts["world_size"]

    @property
    def lora(self) -> dict[str, Any] | None:
        """`r`, `lora_alpha`, `adapter_name`, `holds_base_weights`, `config_in_checkpoint` and `needs_config`."""
        return self.facts["lora"]

    @property
    def model_class(self) -> type[tf.PreTrainedModel]:
        return getattr(tf, self.facts["model_class"])

    @property
    def truth(self) -> Path:
        """Holds `model/` from `save_pretrained` (merged, for LoRA) and `adapter/` as PEFT saves it."""
        return self.folder / "truth" / self.variant_name

    def variant(self, name: str) -> "Case":
        """The same checkpoint with the truth about another step, model or adapter in it."""
        assert name in self.facts.get("variants", []), f"{self.folder.name} has no variant {name}"
        return dataclasses.replace(self, variant_name=name)

    def copy(self, parent: Path) -> "Case":
        return dataclasses.replace(self, folder=Path(shutil.copytree(self.folder, parent / self.folder.name)))

    def arguments(self) -> list[str]:
        """What a user must type: the checkpoint, and only what it cannot tell."""
        words = [self.checkpoint]
        if self.base.exists():
            words += ["--base", self.base]
        if self.tokenizer:
            words += ["--tokenizer", self.tokenizer]
        if self.lora and not self.lora["config_in_checkpoint"]:
            if self.lora["needs_config"]:
                words += ["--adapter-config", self.truth / "adapter" / "adapter_config.json"]
            else:
                words += ["--lora-alpha", self.lora["lora_alpha"]]
        return [str(word) for word in words]

    def state(self) -> Tensors:
        """The live model's state dict, under its names in memory, with every tied alias.

        Stored fixtures keep only the `save_pretrained` copy, so theirs is that model's: merged, for LoRA.
        """
        file = self.truth / "state.safetensors"
        return load_file(file) if file.exists() else self.load(self.truth / "model").state_dict()

    def adapter_state(self) -> Tensors:
        return load_file(self.truth / "adapter" / "adapter_model.safetensors")

    def optimizer_state(self) -> Tensors:
        """Keyed `<parameter name>::<field>`, such as `lm_head.weight::exp_avg`."""
        return load_file(self.truth / "optimizer.safetensors")

    def probe(self) -> tuple[Tensors, torch.Tensor]:
        """Arguments for a forward pass, and the logits that the live model gave."""
        tensors = load_file(self.truth / "probe.safetensors")
        logits = tensors.pop("output")
        return {name.removeprefix("input."): value for name, value in tensors.items()}, logits

    def load(self, folder: Path, **options) -> Any:
        """Load any model folder as this case's class, in fp32."""
        return self.model_class.from_pretrained(folder, **IN_FLOAT32, **options)

    def untrained(self) -> tf.PreTrainedModel:
        """The model as the training script built it, before any adapter was added."""
        config = tf.AutoConfig.from_pretrained(self.truth / "model")
        model = self.load(self.start, num_labels=config.num_labels)
        rows = config.get_text_config().vocab_size
        if rows != model.config.get_text_config().vocab_size:
            model.resize_token_embeddings(rows, mean_resizing=False)
        return model

    def load_adapter(self, folder: Path, **options) -> peft.PeftModel:
        """Load any adapter folder onto the untrained model."""
        return peft.PeftModel.from_pretrained(self.untrained(), str(folder), **options)

    def _existing(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).exists() else None
