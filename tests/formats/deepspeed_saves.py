"""Make the archives for `test_zero.py`: `python -m tests.formats.deepspeed_saves PACKAGES OUTPUT [RELEASE]`.

Each release is installed into a folder of its own under PACKAGES, and trains tiny models on CPU ranks.
"""

import importlib
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import save_file

from tests.training.ranks import run_on_ranks

REQUIREMENTS = ("einops", "hjson", "msgpack", "py-cpuinfo")
ALPHA, LEARNING_RATE, DECAY = 6, 1e-3, 0.1
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 8}}
REFUSED = ("tensor", "pipeline", "expert")  # these are saved untrained
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class Case(NamedTuple):
    ranks: int
    zero: dict  # the config's `zero_optimization`
    config: dict = BF16
    tied: bool = False
    frozen: tuple[str, ...] = ()  # parts of the names of the frozen parameters
    lora: bool = False  # saved without the frozen parameters, as Trainer does
    steps: int = 1  # each is saved
    fused: bool = False  # at stage 0, the optimizer has one flat master for each group, as it has for FusedAdam
    parallel: str = ""  # another kind of parallelism, over two ranks


RELEASES = {
    "0.20.4": {
        "stage0-fp32": Case(1, {"stage": 0}, {}),
        "stage0-bf16": Case(2, {"stage": 0}, tied=True, frozen=("0.mlp",)),
        "stage0-fp16-fused": Case(1, {"stage": 0}, FP16, tied=True, fused=True),
        "stage1-aligned": Case(3, {"stage": 1, "parameter_alignment": True}, tied=True, frozen=("0.mlp",)),
        "stage1-bf16-optimizer": Case(3, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
        "stage2": Case(3, {"stage": 2, "round_robin_gradients": True}, steps=3),
        "stage2-fp16-offload": Case(2, {"stage": 2, **OFFLOAD}, FP16, frozen=("embed",)),
        "stage2-elastic": Case(2, {"stage": 2, "elastic_checkpoint": True}),
        "stage2-lora": Case(2, {"stage": 2}, tied=True, lora=True),
        "stage3": Case(3, {"stage": 3, "sub_group_size": 300}, steps=3),
        "stage3-11-ranks": Case(11, {"stage": 3}, tied=True, frozen=("0.mlp",)),
        "stage3-fp32-hpz": Case(4, {"stage": 3, "zero_hpz_partition_size": 2}, {}),
        "stage3-lora": Case(2, {"stage": 3}, tied=True, lora=True),
        "stage2-sequence-parallel": Case(4, {"stage": 2}, parallel="sequence"),
        "stage3-sequence-parallel": Case(4, {"stage": 3}, frozen=("0.mlp",), parallel="sequence"),
        "tensor-parallel": Case(2, {"stage": 1}, BF16 | {"tensor_parallel": {"autotp_size": 2}}, parallel="tensor"),
        "pipeline-parallel": Case(2, {"stage": 1}, parallel="pipeline"),
        "expert-parallel": Case(2, {"stage": 2}, parallel="expert"),
    },
    "0.14.5": {
        "stage0-bf16": Case(2, {"stage": 0}),
        "stage2": Case(3, {"stage": 2}, tied=True, frozen=("0.mlp",)),
        "stage3": Case(2, {"stage": 3, "sub_group_size": 300}, tied=True, frozen=("0.mlp",)),
    },
}


def base_model(tied: bool) -> tf.PreTrainedModel:
    """Few of its sizes divide by a world size, and its values are exact in both 16-bit dtypes."""
    sizes = {"vocab_size": 19, "hidden_size": 14, "intermediate_size": 11, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, **heads, tie_word_embeddings=tied))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randint(-31, 32, parameter.shape, generator=generator) / 128 + (parameter.ndim == 1)
    return model


def import_deepspeed(installed: Path):
    """CPU ranks need no compiled operation, and DeepSpeed only has to be told that they can run float16."""
    sys.path.insert(0, str(installed))
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=os.environ["WORLD_SIZE"])
    import deepspeed

    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    accelerator = type(deepspeed.get_accelerator())
    accelerator.pin_memory = lambda _, tensor, *args, **kwargs: tensor
    accelerator.is_fp16_supported = lambda _: True
    accelerator.supported_dtypes = lambda _: [torch.float32, torch.bfloat16, torch.float16]
    return deepspeed


def parallelised(deepspeed, model: torch.nn.Module, kind: str) -> tuple[torch.nn.Module, object]:
    """The model to train, and what DeepSpeed takes as `mpu`."""
    deepspeed.init_distributed("gloo")
    if kind == "sequence":
        mpu = importlib.import_module("deepspeed.runtime.sequence_parallel.parallel_state_sp")
        mpu.initialize_sequence_parallel(2)
        return model, mpu
    if kind == "pipeline":
        return deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(2)], num_stages=2), None
    if kind == "expert":
        model.experts = deepspeed.moe.layer.MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2)
    return model, None


def train(case: Case, installed: Path, folder: Path) -> None:
    """Runs on each rank."""
    deepspeed, model = import_deepspeed(installed), base_model(case.tied)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "base")
    model, mpu = parallelised(deepspeed, model, case.parallel)
    if case.lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=ALPHA, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not any(part in name for part in case.frozen)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == ndim], "weight_decay": DECAY * (ndim - 1)} for ndim in (2, 1)]
    if case.parallel == "expert":
        groups = deepspeed.moe.utils.configure_moe_param_groups(trained)
    if case.fused:
        deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": case.zero, **case.config}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)
    if case.parallel in REFUSED:
        engine.save_checkpoint(folder / "run")
        return
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(case.steps):
        ids = torch.randint(19, (1, 12), generator=generator)
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
        engine.save_checkpoint(folder / "run", exclude_frozen_parameters=case.lora)
    truth = live_state(deepspeed, engine)
    if dist.get_rank() == 0:
        save_file({name: tensor.detach().clone() for name, tensor in truth.items()}, folder / "truth.safetensors")


def live_state(deepspeed, engine) -> dict[str, torch.Tensor]:
    """Each trained parameter's master, and its first moment under NAME.exp_avg, from the running optimizer."""
    optimizer, truth = engine.optimizer, {}
    names = {parameter: name for name, parameter in engine.module.named_parameters() if parameter.requires_grad}
    if engine.zero_optimization_stage() == 3:
        for parameter, name in names.items():
            truth[name] = deepspeed.utils.safe_get_full_fp32_param(parameter)
            truth[f"{name}.exp_avg"] = deepspeed.utils.safe_get_full_optimizer_state(parameter, "exp_avg")
        return truth
    if not hasattr(optimizer, "optimizer"):
        moments = {f"{name}.exp_avg": optimizer.state[parameter]["exp_avg"] for parameter, name in names.items()}
        return {name: parameter for parameter, name in names.items()} | moments
    # Each 16-bit parameter is a view of a storage that the ranks' masters mirror.
    low = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", None) or optimizer.fp16_groups
    for parameters, group in zip(low, optimizer.optimizer.param_groups):
        masters = group["params"] * (len(parameters) // len(group["params"]))
        for parameter, master in zip(parameters, masters):
            for suffix, own in {"": master, ".exp_avg": optimizer.optimizer.state[master]["exp_avg"]}.items():
                whole = _gathered(own.detach()) if hasattr(optimizer, "partition_count") else own
                truth[names[parameter] + suffix] = whole.as_strided(
                    parameter.shape,
                    parameter.stride(),
                    parameter.storage_offset() if len(masters) > len(group["params"]) else 0,
                )
    return truth


def _gathered(partition: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(partition) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, partition)
    return torch.cat(parts)


def main(packages: str, output: str, *releases: str) -> None:
    Path(output).mkdir(parents=True, exist_ok=True)
    for release in releases or RELEASES:
        installed = Path(packages, f"deepspeed-{release}").absolute()
        if not installed.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", installed]
            subprocess.run([*pip, f"deepspeed=={release}", *REQUIREMENTS], check=True)
        with tempfile.TemporaryDirectory() as scratch:
            for name, case in RELEASES[release].items():
                run_on_ranks(case.ranks, train, case, installed, Path(scratch, name), timeout=600)
                for script in Path(scratch, name).glob("run/*.py"):
                    script.write_text("")  # DeepSpeed's own code is not kept
            with tarfile.open(Path(output, f"deepspeed-{release}.tar.xz"), "w:xz") as archive:
                archive.add(scratch, ".")
        print(f"saved {release}")


if __name__ == "__main__":
    main(*sys.argv[1:])
