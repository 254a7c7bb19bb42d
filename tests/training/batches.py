"""Inputs for the tiny models."""

import torch

from tests.training.models import IMAGE_TOKEN


def probe_inputs(model: torch.nn.Module, *, rows: int = 2, length: int = 8, seed: int = 1) -> dict[str, torch.Tensor]:
    """Arguments for a forward pass."""
    generator = torch.Generator().manual_seed(seed)
    config = model.config
    ids = torch.randint(4, IMAGE_TOKEN, (rows, length), generator=generator)
    if config.get_text_config().vocab_size > IMAGE_TOKEN + 1:
        ids[:, -2] = IMAGE_TOKEN + 1  # The first added token, so that its row of the embedding matters.
    inputs = {"input_ids": ids}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(1)
    if hasattr(config, "vision_config"):
        ids[:, 1 : 1 + config.image_seq_length] = IMAGE_TOKEN
        side = config.vision_config.image_size
        inputs["pixel_values"] = torch.randn(rows, 3, side, side, generator=generator)
    return inputs


def training_batch(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The one sample that every rank trains on at every step.

    The gradient then depends on neither the world size nor the data order, so a run resumed on any number of ranks
    must reach the weights of the uninterrupted one.
    """
    inputs = probe_inputs(model, rows=1, length=48, seed=2)
    is_classifier = any(type(module).__name__.endswith("ForSequenceClassification") for module in model.modules())
    return inputs | {"labels": torch.tensor([1]) if is_classifier else inputs["input_ids"].clone()}


def training_dataset(model: torch.nn.Module) -> list[dict[str, torch.Tensor]]:
    """The training batch as a dataset for Trainer, long enough for any recipe to stay in its first epoch."""
    return [{name: value[0] for name, value in training_batch(model).items()}] * 256
