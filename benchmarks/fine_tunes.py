"""Short, real fine-tunes of small published models, on which `checks.py` measures the statistical checks."""

import random
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers as tf
from huggingface_hub import snapshot_download

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, SAVED_STEPS, TOKENS = 12, (6, 10, 12), 64


@dataclass(frozen=True)
class FineTune:
    model: str
    rate: float
    trained: tuple[str, ...] = ("",)  # parts of the names of the parameters that are not frozen
    optimizer: str = "AdamW"
    is_dna: bool = False
    is_moe: bool = False
    adapter: str | None = None


FINE_TUNES = {
    "pythia-light": FineTune(PYTHIA, 1e-5),
    "pythia-heavy": FineTune(PYTHIA, 2e-3),
    "pythia-frozen": FineTune(PYTHIA, 1e-4, trained=("4.attention", "5.attention")),
    "pythia-sgd": FineTune(PYTHIA, 1e-2, trained=("layers",), optimizer="SGD"),
    "pythia-dna": FineTune(PYTHIA, 3e-4, is_dna=True),
    "pythia-lora": FineTune(PYTHIA, 1e-3, adapter="lora"),
    "pythia-dora": FineTune(PYTHIA, 1e-3, adapter="dora"),
    "smol-light": FineTune(SMOL, 1e-5),
    "smol-heavy": FineTune(SMOL, 3e-3),
    "smol-frozen": FineTune(SMOL, 1e-4, trained=("layers.27.", "layers.28.", "layers.29.")),
    "smol-moe": FineTune(SMOL, 1e-4, trained=("layers",), is_moe=True),
    "smol-lora": FineTune(SMOL, 1e-3, adapter="lora"),
}


def published(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))


def base_of(name: str, folder: Path) -> Path:
    """The folder of the model that a fine-tune starts from."""
    tune = FINE_TUNES[name]
    if tune.is_moe and not (folder / "moe-base").exists():
        _write_moe(published(tune.model), folder / "moe-base")
    return folder / "moe-base" if tune.is_moe else published(tune.model)


def _write_moe(dense: Path, folder: Path) -> None:
    """Three layers of the dense model, with the MLPs of 24 of its layers as their experts."""
    source = tf.AutoModelForCausalLM.from_pretrained(dense)
    kept = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    sizes = {field: getattr(source.config, field) for field in kept}
    model = tf.MixtralForCausalLM(tf.MixtralConfig(**sizes, num_hidden_layers=3, tie_word_embeddings=True))
    state = model.state_dict() | source.state_dict()
    for layer in range(3):
        mlps = [block.mlp for block in source.model.layers[layer:24:3]]
        prefix = f"model.layers.{layer}.mlp.experts"
        state[f"{prefix}.gate_up_proj"] = torch.stack([torch.cat([m.gate_proj.weight, m.up_proj.weight]) for m in mlps])
        state[f"{prefix}.down_proj"] = torch.stack([mlp.down_proj.weight for mlp in mlps])
    model.load_state_dict(state, strict=False)
    model.bfloat16().save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(dense).save_pretrained(folder)


def train(name: str, folder: Path) -> None:
    """Save the trained parameters of each of `SAVED_STEPS` as `folder/name/STEP.pt`."""
    tune, base = FINE_TUNES[name], base_of(name, folder)
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).train()
    for key, parameter in model.named_parameters():
        parameter.requires_grad = any(part in key for part in tune.trained)
    if tune.adapter:
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", use_dora=tune.adapter == "dora")
        model = peft.get_peft_model(model, config)
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = getattr(torch.optim, tune.optimizer)(trained.values(), lr=tune.rate, fused=True)
    rng = random.Random(0)
    dna = " ".join("".join(rng.choices("ACGT", k=3)) for _ in range(2000))
    text = dna if tune.is_dna else " ".join(" ".join(topics.values()).split())[:20_000]
    ids = torch.tensor(tf.AutoTokenizer.from_pretrained(base)(text)["input_ids"])
    (folder / name).mkdir(parents=True, exist_ok=True)
    for step, batch in enumerate(ids.split(TOKENS)[:STEPS], 1):
        model(input_ids=batch[None], labels=batch[None]).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in SAVED_STEPS:
            state = peft.get_peft_model_state_dict(model) if tune.adapter else trained
            torch.save({key: tensor.detach() for key, tensor in state.items()}, folder / name / f"{step}.pt")
