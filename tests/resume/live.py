"""A live model and its optimizer in this process, saved as a trainer would and then continued from the output."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as tf

import fsdp_convert
from tests.training import loop, models
from tests.training.assertions import assert_same_tensors
from tests.training.synthetic import write_dcp

MakeOptimizer = Callable[[torch.nn.Module], torch.optim.Optimizer]


@dataclass
class Live:
    folder: Path
    model: tf.PreTrainedModel
    optimizer: torch.optim.Optimizer
    make_optimizer: MakeOptimizer

    @classmethod
    def trained(cls, folder: Path, make_optimizer: MakeOptimizer = loop.adamw, build=models.llama) -> "Live":
        model = build()
        model.save_pretrained(folder / "base")
        optimizer = make_optimizer(model)
        loop.train(model, optimizer)
        return cls(folder, model, optimizer, make_optimizer)

    @property
    def checkpoint(self) -> Path:
        (self.folder / "step_2").mkdir(exist_ok=True)
        return self.folder / "step_2"

    @property
    def output(self) -> Path:
        return self.folder / "out"

    def named_state(self, prefix: str = "") -> dict[str, Any]:
        """The optimizer's state dict as FSDP gives it."""
        names = {parameter: prefix + name for name, parameter in self.model.named_parameters()}
        groups = [group | {"params": [names[p] for p in group["params"]]} for group in self.optimizer.param_groups]
        return {"state": {names[p]: dict(slots) for p, slots in self.optimizer.state.items()}, "param_groups": groups}

    def save_sharded(self, state: dict[str, Any] | None = None, weights: dict[str, Any] | None = None) -> "Live":
        write_dcp({"model": weights or self.model.state_dict()}, self.checkpoint / "pytorch_model_fsdp_0")
        write_dcp({"optimizer": state or self.named_state()}, self.checkpoint / "optimizer_0")
        return self

    def save_by_position(self, state: dict[str, Any] | None = None, weights: dict[str, Any] | None = None) -> "Live":
        torch.save(weights or self.model.state_dict(), self.checkpoint / "pytorch_model.bin")
        torch.save(state or self.optimizer.state_dict(), self.checkpoint / "optimizer.bin")
        return self

    def prepare(self, target: str = "accelerate", **options) -> fsdp_convert.Report:
        options = {"base": self.folder / "base", "output": self.output, "overwrite": True} | options
        return fsdp_convert.prepare_resume(self.checkpoint, target=target, **options)

    def assert_continues(self, make_optimizer: MakeOptimizer | None = None) -> None:
        """A model and an optimizer that load the output take the same next step as the live ones."""
        model = type(self.model).from_pretrained(self.output)
        optimizer = (make_optimizer or self.make_optimizer)(model)
        optimizer.load_state_dict(torch.load(self.output / "optimizer.bin", weights_only=True))
        loop.train(model, optimizer, steps=1)
        loop.train(self.model, self.optimizer, steps=1)
        assert_same_tensors(model.state_dict(), self.model.state_dict(), tolerance=1e-6)

    def printed_groups(self, report: fsdp_convert.Report, model: torch.nn.Module) -> list[dict[str, Any]]:
        """Run the summary's lines that freeze parameters and build the optimizer's groups."""
        names = {"json": json, "model": model}
        exec("\n".join(line for line in report.usage if line.startswith(("names", "for", "groups"))), names)
        return names.get("groups", [])
