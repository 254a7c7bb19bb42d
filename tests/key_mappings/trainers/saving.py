"""What every trainer's cases share: their sizes, and the saving of a live model from FSDP ranks."""

import abc
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as tf
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

VOCAB, WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, EXPERTS, LAYERS, LENGTH = 19, 32, 4, 2, 8, 24, 4, 2, 12
RANK, ALPHA, THETA, EPSILON = 2, 6, 10_000.0, 1e-5


class Live(NamedTuple):
    config: tf.PretrainedConfig  # of the same architecture in transformers
    model: torch.nn.Module
    logits: Callable | None = None  # from the model and a batch of one, if calling it does not give them


def config(model_type: str, **settings) -> tf.PretrainedConfig:
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
    constants = {"rms_norm_eps": EPSILON, "rope_theta": THETA, "max_position_embeddings": 64}
    return tf.AutoConfig.for_model(model_type, **sizes | tokens | constants | settings)


def save(live: Live, folder: Path) -> None:
    """Give the model random weights, record its logits, then shard and save it."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, VOCAB, (1, LENGTH), generator=generator)
    biases = [(name, buffer) for name, buffer in live.model.named_buffers() if "expert_bias" in name]
    with torch.no_grad():
        for name, tensor in [*live.model.named_parameters(), *(biases if "deepseek" in folder.name else [])]:
            # Few distinct values keep the archives small.
            values = torch.randint(-3, 4, tensor.shape, generator=generator) * 0.1
            tensor.copy_(values + (tensor.dim() == 1 and ("norm" in name or "ln_f" in name) and "bias" not in name))
        logits = live.logits(live.model.eval(), ids) if live.logits else live.model.eval()(ids)
    fully_shard(live.model)
    dcp.save({"model": live.model.state_dict()}, checkpoint_id=folder / "step-1")
    if dist.get_rank() == 0:
        live.config.save_pretrained(folder / "base")
        save_file({"input_ids": ids, "logits": logits.float().reshape(1, LENGTH, VOCAB)}, folder / "probe.safetensors")


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers for the data, logging and GPU packages that a trainer imports, and that its model code does not use."""

    def __init__(self, *packages: str) -> None:
        self.packages = packages

    def install(self) -> None:
        sys.meta_path.append(self)

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module) -> None:
        def attribute(name: str):
            if name.startswith("__"):
                raise AttributeError(name)
            return _Anything(name, (), {}) if name[0].isupper() else mock.MagicMock()

        module.__getattr__, module.__version__ = attribute, "99.0.0"


class _Anything(abc.ABCMeta):
    """A class that can be a base class, an annotation or an enum."""

    def __getattr__(cls, name: str):
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.MagicMock()

    def __getitem__(cls, _):
        return cls

    def __call__(cls, *args, **kwargs):
        return mock.MagicMock() if cls.__bases__ == (object,) else super().__call__(*args, **kwargs)
