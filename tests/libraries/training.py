"""Training any module, in this process or on real FSDP ranks."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from tests.training.loop import adamw, fsdp


def moved(model, amount=0.02):
    """Move every trainable parameter, as training would."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(amount * torch.randn_like(parameter))
    return model.eval()


def train_on_ranks(model, run, folder, shard=fsdp):
    """On each rank: two steps on `run(model)`, then a save. Returns the whole state and the live output."""
    shard(model)
    optimizer = adamw(model)
    for group in optimizer.param_groups:
        group["lr"] = 1e-3
    for _ in range(2):
        run(model.train()).flatten()[::3].sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    with torch.no_grad():
        return state, run(model.eval())


def run_usage(report, **names):
    """Run the lines that the summary prints, and return the variables that they make."""
    import peft
    import safetensors.torch
    import transformers

    variables = {"peft": peft, "safetensors": safetensors, "torch": torch, "transformers": transformers, **names}
    exec("\n".join(report.usage), variables)
    return variables


def statuses(report):
    return {check.name: check.status for check in report.checks}
