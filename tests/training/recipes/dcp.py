"""Checkpoints from a script that calls `dcp.save` itself, in each of its forms and on each mesh."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.training import loop, models
from tests.training.recipe import Recipe
from tests.training.starting import Start, pretrained
from tests.training.witness import Witness

CHECKPOINT = "checkpoint"

Save = Callable[[dict[str, Any], dict[str, Any]], None]


def _model_only(weights, _optimizer, **writer_options) -> None:
    dcp.save({"model": weights}, storage_writer=dcp.FileSystemWriter(CHECKPOINT, **writer_options))


def _without_collectives(weights, _optimizer) -> None:
    dcp.save({"model": weights}, storage_writer=dcp.FileSystemWriter(CHECKPOINT), use_collectives=False)


def with_dcp(save: Save = _model_only, start: Start = pretrained, shard: loop.Shard = loop.fsdp) -> dict[str, Any]:
    """Train, then call `save` with the model's and the optimizer's sharded state dicts."""
    witness = Witness(start())
    optimizer = loop.shard_and_train(witness.model, shard)
    save(*get_state_dict(witness.model, optimizer))
    witness.record(optimizer)
    return witness.facts(CHECKPOINT)


def _saved_with(**options) -> Callable[[], dict[str, Any]]:
    return partial(with_dcp, partial(_model_only, **options))


def _zstd(weights, optimizer) -> None:
    _model_only(weights, optimizer, _extensions=[ZStandard()])


def _safetensors(weights, optimizer) -> None:
    _model_only(weights, optimizer, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)


def _hugging_face_writer(weights, _optimizer) -> None:
    files = {name: 1 + index % 2 for index, name in enumerate(weights)}
    writer = dcp.HuggingFaceStorageWriter(CHECKPOINT, fqn_to_index_mapping=files, save_distributed=True)
    dcp.save(weights, storage_writer=writer)


def _app_state(weights, optimizer) -> None:
    dcp.save({"app": {"model": weights, "optim": optimizer}}, checkpoint_id=CHECKPOINT)


def _ema() -> dict[str, Any]:
    witness = Witness(pretrained())
    loop.fsdp(witness.model)
    before = {name: tensor.clone() for name, tensor in witness.model.state_dict().items()}
    loop.train(witness.model, loop.adamw(witness.model))
    weights = witness.model.state_dict()
    average = {name: 0.5 * before[name] + 0.5 * tensor for name, tensor in weights.items()}
    dcp.save({"ema": average, "model": weights}, checkpoint_id=CHECKPOINT)
    witness.record()
    witness.record(variant="ema", state=average)
    return witness.facts(CHECKPOINT)


def _untied_after_loading():
    model = pretrained(models.tied_llama)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    return model


def llama_for_tp():
    return pretrained(partial(models.llama, num_key_value_heads=2))


RECIPES = [
    Recipe("dcp-plain", with_dcp),
    Recipe("dcp-file-per-tensor", _saved_with(single_file_per_rank=False)),
    Recipe("dcp-threads", _saved_with(thread_count=2)),
    Recipe("dcp-safetensors", partial(with_dcp, _safetensors)),
    Recipe("dcp-no-collectives", partial(with_dcp, _without_collectives)),
    Recipe("dcp-zstd", partial(with_dcp, _zstd)),
    Recipe("dcp-hf-writer", partial(with_dcp, _hugging_face_writer)),
    Recipe("dcp-app-state", partial(with_dcp, _app_state)),
    Recipe("dcp-ema", _ema),
    Recipe("dcp-tied-diverged", partial(with_dcp, start=_untied_after_loading)),
    Recipe("hsdp", partial(with_dcp, shard=loop.hsdp), world_size=4),
    Recipe("fsdp-tp", partial(with_dcp, start=llama_for_tp, shard=loop.fsdp_over_tp), world_size=4),
]
