"""A fine-tune in milliseconds: publish a base, move a model's weights, shard its state dict and convert that."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert.reports import Report
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint

Tensors = dict[str, torch.Tensor]
TOKENS = {"vocab_size": models.VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACK = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = torch.arange(4, 12)[None]


def bert(kind: type = tf.BertForMaskedLM, **config) -> tf.PreTrainedModel:
    return models.randomized(kind(tf.BertConfig(**TOKENS | STACK | config)))


def gpt2(kind: type = tf.GPT2LMHeadModel) -> tf.PreTrainedModel:
    return models.randomized(kind(tf.GPT2Config(**TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=64)))


def qwen2_vl() -> tf.PreTrainedModel:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = TOKENS | STACK | {"num_key_value_heads": 1, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
    config = tf.Qwen2VLConfig(text_config=text, vision_config=vision)
    return models.randomized(tf.Qwen2VLForConditionalGeneration(config))


def whisper() -> tf.PreTrainedModel:
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 37}
    stacks = {f"{side}_{field}": value for side in ("encoder", "decoder") for field, value in sizes.items()}
    audio = {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1}
    return models.randomized(
        tf.WhisperForConditionalGeneration(tf.WhisperConfig(**TOKENS | stacks | audio, d_model=16))
    )


def wav2vec2(kind: type = tf.Wav2Vec2ForCTC) -> tf.PreTrainedModel:
    convolutions = {"conv_dim": (8, 8), "conv_stride": (10, 10), "conv_kernel": (10, 10)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    return models.randomized(kind(tf.Wav2Vec2Config(**TOKENS | STACK | convolutions | positions)))


def inputs_for(model: tf.PreTrainedModel) -> Tensors:
    noise = torch.Generator().manual_seed(0)
    inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        shape = (1, model.config.num_mel_bins, 2 * model.config.max_source_positions)
        return inputs | {"input_features": torch.randn(shape, generator=noise)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(1, 2000, generator=noise)}
    return inputs | {"input_ids": IDS}


def untie_head(model: tf.PreTrainedModel) -> tf.PreTrainedModel:
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach() + 0.1 * torch.randn_like(head.weight))
    return model


def edit_json(file: Path, *, without: tuple[str, ...] = (), **fields: Any) -> None:
    document = json.loads(file.read_text()) | fields
    file.write_text(json.dumps({key: value for key, value in document.items() if key not in without}))


def said(report: Report, kind: str) -> str:
    return "\n".join(note.text for note in report.notes if note.kind == kind)


class Bench:
    def __init__(self, folder: Path):
        self.base, self.checkpoint, self.output = folder / "base", folder / "run/checkpoint-2", folder / "output"

    def publish(self, model: tf.PreTrainedModel, dtype: torch.dtype = torch.float32, **options) -> "Bench":
        copy.deepcopy(model).to(dtype).save_pretrained(self.base, **options)
        models.tokenizer().save_pretrained(self.base)
        self.base_class = type(model)
        return self

    def replace_base_weights(self, tensors: Tensors) -> None:
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, self.base / "model.safetensors", {"format": "pt"})

    def train(self, kind: type | None = None, **options) -> Any:
        """Load the base in fp32 and move every weight."""
        torch.manual_seed(0)
        model = (kind or self.base_class).from_pretrained(self.base, dtype=torch.float32, **options)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
        return model

    def convert(self, live: torch.nn.Module | Tensors, **options) -> Report:
        write_trainer_checkpoint(live if isinstance(live, dict) else live.state_dict(), self.checkpoint)
        defaults = {"base": self.base, "output": self.output, "device": "cpu"}
        return fsdp_convert.convert(self.checkpoint, **defaults | options)

    def written(self, name: str = "config.json") -> dict[str, Any]:
        return json.loads((self.output / name).read_text())

    def assert_gives(self, live: tf.PreTrainedModel) -> None:
        """The output names the live model's class, and loads with its values and logits."""
        assert self.written()["architectures"] == [type(live).__name__]
        loaded, report = type(live).from_pretrained(self.output, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"]
        assert_same_tensors(loaded.state_dict(), live.state_dict())
        with torch.no_grad():
            torch.testing.assert_close(loaded(**inputs_for(live))[0], live.eval()(**inputs_for(live))[0])

    def assert_named_like_the_base(self) -> None:
        assert tensors_on_disk(self.output).keys() == tensors_on_disk(self.base).keys()
