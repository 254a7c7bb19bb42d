"""Generate one input: `python -m benchmarks.inputs KIND SHAPE RANKS FOLDER`."""

import gc
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.shapes import LLAMA_70B, PYTHIA
from benchmarks.shards import role, whole, write_shards

MODEL = "pytorch_model_fsdp_0"


def skeleton(shape: str) -> transformers.PreTrainedModel:
    if shape == "llama-70b":
        config = transformers.LlamaConfig(**LLAMA_70B)
    else:
        hidden, layers, heads = PYTHIA[shape]
        config = transformers.GPTNeoXConfig(
            vocab_size=50304,
            hidden_size=hidden,
            intermediate_size=4 * hidden,
            num_hidden_layers=layers,
            num_attention_heads=heads,
        )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def base(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """A bf16 model with a byte-level tokenizer, under the names that Pythia has on disk."""
    model.config.update({"architectures": [type(model).__name__], "dtype": "bfloat16"})
    model.config.save_pretrained(folder)
    made, weights = {}, {}
    for name, tensor in model.state_dict().items():
        if role(name) not in made:
            made[role(name)] = whole(f"base.{name}", tensor.shape, ranks).bfloat16()
        weights[name.replace("lm_head", "embed_out")] = made[role(name)].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def checkpoint(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    state = {("model", name): tensor for name, tensor in model.state_dict().items()}
    write_shards(folder / MODEL, state, ranks)
    transformers.TrainerState(global_step=1, max_steps=10, train_batch_size=1).save_to_json(
        folder / "trainer_state.json"
    )


def hollow(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """Real metadata over sparse shard files, for commands that read no tensor data."""
    small_ends = sorted(model.state_dict().items(), key=lambda item: item[1].ndim)
    small_ends.append(small_ends.pop(0))
    write_shards(folder / MODEL, {("model", name): tensor for name, tensor in small_ends}, ranks, sparse=True)


def lora(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """An adapter on every linear layer, as Trainer shards it, and the same adapter as a PEFT folder beside it."""
    import peft

    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.device("meta"):
        model = peft.get_peft_model(model, config)
    adapter = {name.replace(".default", ""): tensor for name, tensor in model.state_dict().items() if "lora_" in name}
    write_shards(folder / MODEL, {("model", name): tensor for name, tensor in adapter.items()}, ranks)
    model.peft_config["default"].save_pretrained(folder.with_name("peft"))
    weights = {name: whole(f"model.{name}", tensor.shape, ranks) for name, tensor in adapter.items()}
    save_file(weights, folder.with_name("peft") / "adapter_model.safetensors", {"format": "pt"})


def training(model: transformers.PreTrainedModel, ranks: int, folder: Path) -> None:
    """A checkpoint with AdamW's moments, Trainer's two groups and a scheduler."""
    checkpoint(model, ranks, folder)
    parameters = model.state_dict()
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
    write_shards(folder / "optimizer_0", state, ranks)
    torch.save(scheduler.state_dict(), folder / "scheduler.pt")


KINDS = {kind.__name__: kind for kind in (base, checkpoint, hollow, lora, training)}

if __name__ == "__main__":
    kind, shape, ranks, folder = sys.argv[1:]
    gc.disable()  # it would rescan a million chunk records many times over
    KINDS[kind](skeleton(shape), int(ranks), Path(folder))
