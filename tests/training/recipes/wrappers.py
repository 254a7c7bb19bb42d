"""Checkpoints whose keys are not a transformers model's own: it lies inside another module, or there is none."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.training import loop, models
from tests.training.batches import training_batch
from tests.training.recipe import Recipe
from tests.training.recipes.dcp import CHECKPOINT
from tests.training.starting import pretrained
from tests.training.witness import Witness, save_tensors


def _wrapper_names() -> dict[str, Any]:
    witness = Witness(pretrained())
    optimizer = loop.shard_and_train(witness.model)
    witness.record(optimizer)
    # Wrapping after training gives the same names, and spares the seconds that compiling would take.
    layers = witness.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(checkpoint_wrapper(layer), backend="eager")
    compiled = torch.compile(witness.model, backend="eager")
    dcp.save({"model": dict(compiled.named_parameters())}, checkpoint_id=CHECKPOINT)
    return witness.facts(CHECKPOINT)


def _value_head() -> dict[str, Any]:
    """The layout of TRL's PPO wrapper. Only the first rank holds the head's single row."""
    witness = Witness(pretrained())
    summary = torch.nn.Linear(witness.model.config.hidden_size, 1)
    head = torch.nn.ModuleDict({"summary": summary})
    wrapper = torch.nn.ModuleDict({"pretrained_model": witness.model, "v_head": head})
    loop.fsdp(witness.model)
    loop.fsdp(summary)
    optimizer = loop.adamw(wrapper)
    output = witness.model(**training_batch(witness.model), output_hidden_states=True)
    (output.loss + summary(output.hidden_states[-1]).square().mean()).backward()
    optimizer.step()
    dcp.save({"model": wrapper.state_dict()}, checkpoint_id=CHECKPOINT)
    witness.record()
    save_tensors(head.state_dict(prefix="v_head."), Path("truth/value_head.safetensors"))
    return witness.facts(CHECKPOINT)


def _composer() -> dict[str, Any]:
    """The nesting of Composer's sharded saves, whose HuggingFaceModel holds the model as `model`."""
    witness = Witness(pretrained())
    optimizer = loop.shard_and_train(witness.model)
    weights, moments = get_state_dict(torch.nn.ModuleDict({"model": witness.model}), optimizer)
    state = {"model": weights, "optimizers": {"DecoupledAdamW": moments}, "timestamp": {"batch": loop.STEPS}}
    checkpoint = f"ep0-ba{loop.STEPS}"
    dcp.save({"state": state, "rng": [{"torch": torch.get_rng_state()}]}, checkpoint_id=checkpoint)
    witness.record(optimizer)
    return witness.facts(checkpoint)


class _Regressor(torch.nn.Module):
    """No transformers model, with a 4-D parameter, a boolean buffer and an integer scalar."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Conv2d(2, 5, kernel_size=2)
        self.blocks = torch.nn.ModuleList([torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)])
        self.register_buffer("mask", torch.arange(5) % 2 == 0)
        self.register_buffer("samples_seen", torch.tensor(41))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.blocks[1](self.blocks[0](self.stem(images).flatten(1) * self.mask).tanh())


def _custom_module() -> dict[str, Any]:
    model = models.randomized(_Regressor())
    loop.fsdp(model)
    optimizer = loop.adamw(model)
    model(torch.randn(4, 2, 2, 2)).square().mean().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=CHECKPOINT)
    save_tensors(model.state_dict(), Path("truth/state.safetensors"))
    return {"checkpoint": CHECKPOINT, "lora": None}


RECIPES = [
    Recipe("dcp-wrapper-names", _wrapper_names),
    Recipe("value-head", _value_head),
    Recipe("composer", _composer),
    Recipe("custom-module", _custom_module, "raw"),
]
