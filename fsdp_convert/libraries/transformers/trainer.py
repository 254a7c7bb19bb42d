"""The rules of transformers' Trainer that a resumed run must agree with."""

import torch

from fsdp_convert.libraries.releases import installed


def restores_batch_size() -> bool:
    """Whether a resumed Trainer takes its batch size from trainer_state.json, whatever its arguments say."""
    return installed("transformers") < (5, 6)


def decayed_parameters(model: torch.nn.Module) -> set[str]:
    """Those to which Trainer applies weight decay."""
    from transformers import Trainer  # it takes seconds to import

    return set(Trainer.get_decay_parameter_names(None, model))
