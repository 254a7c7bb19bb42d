"""The releases whose models are saved, and what each needs in order to be imported."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.key_mappings.trainers import others, titan
from tests.key_mappings.trainers.saving import StandIns, save


class Release(NamedTuple):
    models: Callable
    requirements: tuple[str, ...]
    unused: str  # the packages that it imports for other work than its models'


_TITAN = (
    "datasets tyro triton einops google tensorboard wandb grain renderers attn_gym torchvision torchdata "
    "torch_checkpointing"
)
RELEASES = {
    "torchtitan-0.2.2": Release(titan.version_0_2, ("torchtitan==0.2.2", "torchdata"), _TITAN),
    "torchtitan-0.3.0": Release(titan.version_0_3, ("torchtitan==0.3.0", "spmd_types==0.2.3"), _TITAN),
    "torchtitan-0.4.0": Release(
        titan.version_0_4, ("torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"), _TITAN
    ),
    "olmo-core-3.0.0": Release(
        others.olmo_core,
        ("ai2-olmo-core==3.0.0", "dataclass-extensions"),
        "cached_path bettermap importlib_resources omegaconf",
    ),
    "torchtune-0.6.1": Release(
        others.torchtune,
        ("torchtune==0.6.1",),
        "torchao datasets torchdata omegaconf sentencepiece tiktoken torchvision",
    ),
    "litgpt-0.5.13": Release(others.litgpt, ("litgpt==0.5.13", "lightning-utilities"), "lightning jsonargparse"),
}


def save_all(name: str, installed: Path, folder: Path) -> None:
    """Runs on each rank."""
    import torch._dynamo.config
    import torch._inductor.config  # before the stand-ins, since torch must not take one for triton

    os.environ["TORCH_COMPILE_DISABLE"], torch._dynamo.config.disable = "1", True
    sys.path.insert(0, str(installed))
    StandIns(*RELEASES[name].unused.split()).install()
    for case, live in RELEASES[name].models():
        save(live, folder / case)
