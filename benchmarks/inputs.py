"""Generate one input: `python -m benchmarks.inputs KIND SHAPE RANKS FOLDER [OTHER_INPUT]`."""

import gc
import json
import math
import os
import shutil
import sys
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.shapes import LLAMA_70B, MODEL, PYTHIA, TINY_EXPERTS, TINY_QWEN3
from benchmarks.shards import KeyPath, move_first_rank, role, values_of, write_index, write_shards

_BASE_FILE_BYTES = 2 * 10**9  # each file is built in memory
_NO_MOMENTS = {"state": {}, "param_groups": [{"params": [0]}]}


def skeleton(shape: str) -> transformers.PreTrainedModel:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(_config_of(shape), dtype=torch.float32)


def _config_of(shape: str) -> transformers.PretrainedConfig:
    if shape == "llama-70b":
        return transformers.LlamaConfig(**LLAMA_70B)
    if shape in PYTHIA:
        hidden, layers, heads = PYTHIA[shape]
        return transformers.GPTNeoXConfig(
            vocab_size=50304,
            hidden_size=hidden,
            intermediate_size=4 * hidden,
            num_hidden_layers=layers,
            num_attention_heads=heads,
        )
    family, sizes = shape.split("-")
    layers, width = map(int, sizes.split("x"))
    if family == "moe":
        return transformers.Qwen3MoeConfig(num_hidden_layers=layers, num_experts=width, **TINY_QWEN3, **TINY_EXPERTS)
    return transformers.Qwen3Config(num_hidden_layers=layers, hidden_size=width, **TINY_QWEN3)


def _weights(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """The state dict with a tensor for each expert's matrix, as on the Hub. transformers 5 fuses them."""
    weights = {}
    for name, tensor in model.state_dict().items():
        owner, _, fused = name.rpartition(".")
        if owner.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            matrix = tensor[0].chunk(len(parts))[0]
            weights |= {f"{owner}.{expert}.{part}.weight": matrix for expert in range(len(tensor)) for part in parts}
        else:
            weights[name] = tensor
    return weights


def _model_state(weights: dict[str, torch.Tensor]) -> dict[KeyPath, Any]:
    return {("model", name): tensor for name, tensor in weights.items()}


def _save_trainer_state(folder: Path, step: int) -> None:
    state = transformers.TrainerState(global_step=step, max_steps=10, train_batch_size=1)
    state.save_to_json(folder / "trainer_state.json")


def config(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """A base with a byte-level tokenizer and no weights."""
    model.config.update({"architectures": [type(model).__name__], "dtype": "bfloat16"})
    model.config.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def base(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """The bf16 model that the checkpoints start from, under the names that it has on the Hub."""
    config(model, ranks, folder)
    head = "embed_out" if model.config.model_type == "gpt_neox" else "lm_head"
    weights, made, files = _weights(model), {}, {}
    parts = defaultdict(list)
    for name, end in zip(weights, accumulate(2 * tensor.numel() for tensor in weights.values())):
        parts[end // _BASE_FILE_BYTES].append(name)
        if role(name) not in made:
            made[role(name)] = values_of(f"model.{name}", weights[name].shape, step=0).bfloat16()
    for number, names in enumerate(parts.values(), 1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
        tensors = {name.replace("lm_head", head): made[role(name)].clone() for name in names}
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    if len(parts) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def checkpoint(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    write_shards(folder / MODEL, _model_state(_weights(model)), ranks)
    _save_trainer_state(folder, 1)


def steps(model: transformers.PreTrainedModel, ranks: int, folder: Path, first: Path) -> None:
    """Four checkpoints that are hard links to `first`, except for rank 0's file.

    That file makes every tensor differ between the steps. `average` would copy a tensor that is equal in all of them.
    """
    for step in range(1, 5):
        copy = shutil.copytree(first, folder.with_name(f"checkpoint-{step}"), copy_function=os.link)
        if step > 1:
            move_first_rank(copy / MODEL, _model_state(_weights(model)), ranks, step)
            (copy / "trainer_state.json").unlink()
            _save_trainer_state(copy, step)


def long_run(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """10,000 checkpoints, each with its own index. Their shards are hard links to the first one's."""
    metadata = write_shards(folder / MODEL, _model_state(_weights(model)), ranks)
    _save_trainer_state(folder, 1)
    for step in range(2, 10_001):
        copy = folder.with_name(f"checkpoint-{step}")
        shutil.copytree(folder / MODEL, copy / MODEL, copy_function=os.link, ignore=shutil.ignore_patterns(".metadata"))
        write_index(copy / MODEL, metadata)
        _save_trainer_state(copy, step)


def hollow(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """Real metadata over sparse shard files, for commands that read no tensor data."""
    write_shards(folder / MODEL, _model_state(_weights(model)), ranks, sparse=True)


def lora(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """An adapter on every linear layer, as Trainer shards it, and the same adapter as a PEFT folder beside it."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.device("meta"):
        model = peft.get_peft_model(model, config)
    adapter = {name.replace(".default", ""): tensor for name, tensor in model.state_dict().items() if "lora_" in name}
    write_shards(folder / MODEL, _model_state(adapter), ranks)
    model.peft_config["default"].save_pretrained(folder.with_name("peft"))
    weights = {name: values_of(f"model.{name}", tensor.shape, step=1) for name, tensor in adapter.items()}
    save_file(weights, folder.with_name("peft") / "adapter_model.safetensors", {"format": "pt"})


def expert_lora(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """An r=2 adapter on every projection, with a pair of factors for each expert's matrix."""
    adapter = {}
    for name, tensor in _weights(model).items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            adapter[f"{module}.lora_A.weight"] = torch.empty(2, tensor.shape[1], device="meta")
            adapter[f"{module}.lora_B.weight"] = torch.empty(tensor.shape[0], 2, device="meta")
    write_shards(folder / MODEL, _model_state(adapter), ranks)


def training(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """A checkpoint as Trainer saves it, with the optimizer and the scheduler beside the weights."""
    checkpoint(model, ranks, folder)
    optimizer, scheduler = _training_state(_weights(model))
    write_shards(folder / "optimizer_0", optimizer, ranks)
    torch.save(scheduler, folder / "scheduler.pt")


def combined(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """The weights and the optimizer in one DCP folder, as a plain `dcp.save` writes them."""
    weights = _weights(model)
    optimizer, _ = _training_state(weights)
    write_shards(folder, _model_state(weights) | optimizer, ranks)


def zero2(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """DeepSpeed's files for one parameter group, without the moments, which no converter reads."""
    shapes = {name: tensor.shape for name, tensor in _weights(model).items()}
    size = math.ceil(sum(shape.numel() for shape in shapes.values()) / (2 * ranks)) * 2
    starts = dict(zip(shapes, accumulate((shape.numel() for shape in shapes.values()), initial=0)))
    for rank in range(ranks):
        first, end = rank * size, (rank + 1) * size
        names = [name for name, start in starts.items() if first - shapes[name].numel() < start < end]
        parts = [_trained(name, shapes).flatten()[max(0, first - starts[name]) : end - starts[name]] for name in names]
        fields = {"single_partition_of_fp32_groups": [torch.cat(parts)], "base_optimizer_state": _NO_MOMENTS}
        _save_zero_optimizer(folder, rank, {"zero_stage": 2, "partition_count": [ranks], **fields})
    module = {name: _trained(name, shapes).bfloat16() for name in shapes}
    _save_zero_model(folder / "global_step1/mp_rank_00_model_states.pt", module, shapes)


def zero3(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """As `zero2`. The ranks must divide every parameter."""
    shapes = {name: tensor.shape for name, tensor in _weights(model).items()}
    for rank in range(ranks):
        flat = torch.cat([_trained(name, shapes).view(ranks, -1)[rank].clone() for name in shapes])
        fields = {"fp32_flat_groups": [flat], "optimizer_state_dict": _NO_MOMENTS}
        _save_zero_optimizer(folder, rank, {"zero_stage": 3, "partition_count": ranks, **fields})
        module = {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes}
        _save_zero_model(folder / f"global_step1/zero_pp_rank_{rank}_mp_rank_00_model_states.pt", module, shapes)


def _trained(name: str, shapes: dict[str, torch.Size]) -> torch.Tensor:
    return values_of(f"model.{name}", shapes[name], step=1)


def _save_zero_optimizer(folder: Path, rank: int, fields: dict[str, Any]) -> None:
    file = folder / f"global_step1/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"optimizer_state_dict": fields}, file)


def _save_zero_model(file: Path, module: dict[str, torch.Tensor], shapes: dict[str, torch.Size]) -> None:
    torch.save({"module": module, "buffer_names": [], "param_shapes": [shapes], "shared_params": {}}, file)
    (file.parent.parent / "latest").write_text(file.parent.name)


def _training_state(parameters: dict[str, torch.Tensor]) -> tuple[dict[KeyPath, Any], dict[str, Any]]:
    """The state of AdamW with Trainer's two groups after one step, and that of its scheduler."""
    groups = [[name for name, tensor in parameters.items() if tensor.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": [torch.zeros(1)], "weight_decay": decay} for decay in (0.1, 0.0)])
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 10)
    optimizer.step()
    scheduler.step()
    state = {}
    for name, tensor in parameters.items():
        moments = {"step": torch.tensor(1.0), "exp_avg": tensor, "exp_avg_sq": tensor}
        state |= {("optimizer", "state", name, field): value for field, value in moments.items()}
    for number, (group, names) in enumerate(zip(optimizer.param_groups, groups)):
        fields = group | {"params": names}
        state |= {("optimizer", "param_groups", number, field): value for field, value in fields.items()}
    return state, scheduler.state_dict()


KINDS = {
    kind.__name__: kind
    for kind in (config, base, checkpoint, steps, long_run, hollow, lora, expert_lora, training, combined, zero2, zero3)
}

if __name__ == "__main__":
    kind, shape, ranks, *folders = sys.argv[1:]
    gc.disable()  # it would rescan a million chunk records many times over
    KINDS[kind](skeleton(shape), int(ranks), *map(Path, folders))
