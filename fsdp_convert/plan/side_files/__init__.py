"""The files beside the weights that make an output a drop-in for its base."""

from fsdp_convert.plan.side_files.generation import generation_config
from fsdp_convert.plan.side_files.kinds import json_bytes
from fsdp_convert.plan.side_files.model import model_files
from fsdp_convert.plan.side_files.tokenizer import TokenizerChoice

__all__ = ["TokenizerChoice", "generation_config", "json_bytes", "model_files"]
