"""Which checkpoints a path stands for, and their order in training."""

from fsdp_convert.checkpoint.steps.names import step_number
from fsdp_convert.checkpoint.steps.paths import find_steps
from fsdp_convert.checkpoint.steps.step import Step
from fsdp_convert.checkpoint.steps.trainer_state import best_step

__all__ = ["Step", "best_step", "find_steps", "step_number"]
