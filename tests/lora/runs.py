"""A PEFT run in one process: a base on disk, a live model with trained values, and its checkpoints in each style."""

import copy
import dataclasses
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf

import fsdp_convert
from tests.training import models
from tests.training.batches import probe_inputs
from tests.training.synthetic import write_dcp, write_trainer_checkpoint

ALPHA = 12  # 3r, so that the usual guesses of r and 2r both give wrong logits.
STYLES = ("adapter-alone", "with-base")  # As Trainer saves, and as `accelerator.save_state` does.


def lora(**fields: Any) -> Callable[[], peft.LoraConfig]:
    """A factory, because PEFT changes the config that it is given."""
    return lambda: peft.LoraConfig(**{"r": 4, "lora_alpha": ALPHA} | fields)


@dataclasses.dataclass(frozen=True)
class Scenario:
    config: Callable[[], peft.PeftConfig] = dataclasses.field(default_factory=lora)
    build: Callable[[], tf.PreTrainedModel] = models.llama
    load_as: type[tf.PreTrainedModel] | None = None
    load_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    vocab_size: int | None = None
    adapter_name: str = "default"
    needs_config: bool = False


class Run:
    def __init__(self, scenario: Scenario, folder: Path, seed: int = 0, **save_options: Any):
        self.scenario, self.folder, self.base = scenario, folder, folder / "base"
        pretrained = scenario.build()
        pretrained.save_pretrained(self.base, **save_options)
        self.model_class = scenario.load_as or type(pretrained)
        self.model = peft.get_peft_model(self.untrained(seed), scenario.config(), scenario.adapter_name).eval()
        train(self.model)
        self._made = 0

    def untrained(self, seed: int = 1) -> tf.PreTrainedModel:
        """With another seed than the run's, so a new head or new tokens are right only if the adapter holds them."""
        torch.manual_seed(seed)
        model = self.model_class.from_pretrained(self.base, dtype=torch.float32, **self.scenario.load_options)
        if self.scenario.vocab_size:
            model.resize_token_embeddings(self.scenario.vocab_size, mean_resizing=False)
        return model

    def new_folder(self, stem: str) -> Path:
        self._made += 1
        return self.folder / f"{stem}{self._made}"

    def next_stage(self, config: Callable[[], peft.PeftConfig] | None = None, load_as: type | None = None) -> Path:
        """Save the adapter, merge it in memory and train a new one, as DPO after SFT. Returns the saved folder."""
        self.model.save_pretrained(folder := self.new_folder("adapter"))
        model = self.model.merge_and_unload()
        if load_as:
            model = load_as.from_pretrained(None, config=copy.deepcopy(model.config), state_dict=model.state_dict())
            self.model_class = load_as
        self.model = peft.get_peft_model(model, (config or lora(target_modules=["q_proj", "o_proj"]))()).eval()
        train(self.model)
        return folder

    def state(self, style: str = STYLES[0], **options: Any) -> dict[str, torch.Tensor]:
        if style == "with-base":
            return dict(self.model.state_dict())
        return peft.get_peft_model_state_dict(self.model, adapter_name=self.scenario.adapter_name, **options)

    def save(
        self, style: str = STYLES[0], *, optimizer: bool = True, config: bool = False, state: dict | None = None
    ) -> Path:
        folder = write_trainer_checkpoint(state or self.state(style), self.new_folder("saved"))
        if optimizer:
            names = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
            saved = {
                "state": {name: {"step": torch.tensor(1.0)} for name in names},
                "param_groups": [{"params": names}],
            }
            write_dcp({"optimizer": saved}, folder / "optimizer_0", 1)
        if config:
            self.model.peft_config[self.scenario.adapter_name].save_pretrained(folder)
        return folder

    def convert(self, checkpoint: Path, **options: Any) -> fsdp_convert.Report:
        """With the run's base and, where no config gives it, the right alpha."""
        has_config = "adapter_config" in options or (checkpoint / "adapter_config.json").exists()
        defaults = {"base": self.base, "output": self.new_folder("out"), "verify": "tensors"}
        return fsdp_convert.convert(checkpoint, **defaults | ({} if has_config else {"lora_alpha": ALPHA}) | options)

    def assert_same_outputs(self, model: torch.nn.Module, tolerance: float = 2e-4) -> None:
        torch.testing.assert_close(outputs(model), outputs(self.model), rtol=tolerance, atol=tolerance)

    def assert_adapter(self, report: fsdp_convert.Report) -> None:
        """PEFT loads it with no key missing or left over, and computes what the live model does."""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(self.untrained(), report.output)
        self.assert_same_outputs(model)
        assert not model.load_adapter(report.output, "default").unexpected_keys

    def assert_merged(self, report: fsdp_convert.Report) -> None:
        """The merged model computes what the live one does with its adapter unmerged."""
        model, loading = self.model_class.from_pretrained(report.output, output_loading_info=True)
        assert not loading["missing_keys"]
        assert not loading["unexpected_keys"]
        assert report.model_class == self.model_class.__name__
        self.assert_same_outputs(model)


def train(model: torch.nn.Module) -> None:
    """Move every trainable parameter, as training would."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)


def outputs(model: torch.nn.Module) -> torch.Tensor:
    generator, kind = torch.Generator().manual_seed(0), model.main_input_name
    if kind == "input_features":
        features = torch.randn(2, 8, 16, generator=generator)
        inputs = {kind: features, "decoder_input_ids": torch.tensor([[1, 5, 9], [1, 7, 4]])}
    elif kind == "pixel_values":
        inputs = {kind: torch.randn(2, 3, 8, 8, generator=generator)}
    else:
        inputs = probe_inputs(model)
    with torch.no_grad():
        result = model.eval()(**inputs)
    tensors = [value for value in result.values() if torch.is_tensor(value)]
    return torch.cat([tensor.flatten() for tensor in tensors])


def written_config(report: fsdp_convert.Report, name: str = "adapter_config.json") -> dict[str, Any]:
    return json.loads(Path(report.output, name).read_text())
