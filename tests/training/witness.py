"""Record the truth about a live, sharded model, by gathering it and never by reading its checkpoint."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tests.training.batches import probe_inputs

_WRAPPER_NAMES = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.")


def gathered(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Whole copies of sharded tensors. Every rank must call it."""
    whole = {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in tensors.items()}
    return {_WRAPPER_NAMES.sub("", name): t.detach().contiguous().clone() for name, t in whole.items()}


def save_tensors(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    """Gather on every rank and write on the first."""
    whole = gathered(tensors)
    if dist.get_rank() == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file(whole, file)


class Witness:
    """Make one before the model is sharded: it keeps an unsharded twin, through which it saves the live values."""

    def __init__(self, model: torch.nn.Module):
        self.model = model
        self.twin = copy.deepcopy(model)
        self.variants: list[str] = []

    def record(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        variant: str = "",
        state: Mapping[str, torch.Tensor] | None = None,
        live_logits: bool = True,
    ) -> None:
        """Write `truth/<variant>`. Every rank must call it.

        The logits are the sharded model's own. They come from the twin, in fp32, where `state` stands in for the
        model's weights or `live_logits` is off (a model that computes in bf16 is too rough a yardstick).
        """
        folder = Path("truth", variant)
        self.variants += [variant] if variant else []
        whole = gathered(state or self.model.state_dict())
        self.twin.load_state_dict(whole)
        save_tensors(whole, folder / "state.safetensors")
        if optimizer is not None:
            save_tensors(self._by_name(optimizer), folder / "optimizer.safetensors")
        save_tensors(_probe(self.model if live_logits and not state else self.twin), folder / "probe.safetensors")
        if dist.get_rank() == 0:
            self._save_pretrained(folder)

    def facts(self, checkpoint: str, *, holds_base_weights: bool = True, **lora_facts) -> dict[str, Any]:
        """What a recipe returns, to become `case.json`."""
        model, lora = self.twin, None
        if isinstance(model, peft.PeftModel):
            config = model.active_peft_config
            lora = {
                "r": config.r,
                "lora_alpha": config.lora_alpha,
                "adapter_name": model.active_adapter,
                "holds_base_weights": holds_base_weights,
                "config_in_checkpoint": False,
                "needs_config": bool(config.use_rslora or config.alpha_pattern or config.trainable_token_indices),
            } | lora_facts
            model = model.get_base_model()
        return {"checkpoint": checkpoint, "model_class": type(model).__name__, "lora": lora, "variants": self.variants}

    def _by_name(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        return {
            f"{name}::{field}": value
            for name, parameter in self.model.named_parameters()
            for field, value in optimizer.state.get(parameter, {}).items()
        }

    def _save_pretrained(self, folder: Path) -> None:
        model = copy.deepcopy(self.twin)
        if isinstance(model, peft.PeftModel):
            name = model.active_adapter
            # With resized embeddings in `modules_to_save`, PEFT's default adds copies that it then fails to load.
            is_saved = isinstance(model.get_input_embeddings(), peft.utils.ModulesToSaveWrapper)
            embeddings = False if is_saved else "auto"
            model.save_pretrained(str(folder / "adapter"), selected_adapters=[name], save_embedding_layers=embeddings)
            # PEFT puts any adapter but `default` in a folder of its name.
            for file in list((folder / "adapter" / name).glob("*")):
                file.rename(folder / "adapter" / file.name)
            model = model.merge_and_unload()
        model.save_pretrained(folder / "model")


def _probe(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    inputs, was_training = probe_inputs(model), model.training
    with torch.no_grad():
        logits = model.eval()(**inputs).logits
    model.train(was_training)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # With no backward pass, the root unit would stay gathered.
    return {f"input.{name}": value for name, value in inputs.items()} | {"output": logits}
