"""The rules of transformers' Trainer that a resumed run must agree with."""

import torch
from transformers import Trainer


def decayed_parameters(model: torch.nn.Module) -> set[str]:
    """Those to which Trainer applies weight decay."""
    return set(Trainer.get_decay_parameter_names(None, model))
