"""The short, fixed input that a model is run on, for each kind of model."""

import inspect
import random
from typing import Any

import torch

from fsdp_convert.libraries.example_input import ExampleInput, noise
from fsdp_convert.storage.store import Place

TEXT = (
    "Water boils at one hundred degrees Celsius, and it freezes at zero. The sun rises in the east and "
    "sets in the west."
)
_MOST_TOKENS = 16  # each costs a multiplication for every weight; a sound model is far better than chance on these
_MOST_GIVEN_TOKENS = 512  # of the user's text; their logits take 0.3 GB with a vocabulary of 150,000
_WITNESS_TOKENS = 64


def _token_ids(tokenizer_file: Place, text: str) -> list[int]:
    """With `tokenizers` alone, which starts much faster than transformers' classes around it."""
    from tokenizers import Tokenizer

    if not tokenizer_file.is_file():
        return []
    data = tokenizer_file.read()
    try:
        tokenizer = Tokenizer.from_buffer(data)
        tokenizer.no_padding()
        return list(tokenizer.encode(text).ids)
    except Exception:  # the only class that `tokenizers` raises
        return []  # the model still runs, on arbitrary tokens and without a loss


def _pixels(config: Any) -> torch.Tensor:
    size = getattr(config, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    return noise(1, getattr(config, "num_channels", 3), height, width)


def _audio_features(config: Any) -> torch.Tensor:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper takes just one length
        return noise(1, config.num_mel_bins, 2 * config.max_source_positions)
    widths = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    return noise(1, 64, next((getattr(config, name) for name in widths if hasattr(config, name)), 80))


def _main_inputs(model: Any, ids: torch.Tensor) -> dict[str, torch.Tensor]:
    config, main = model.config, model.main_input_name
    encoder = getattr(config, "encoder", None) or getattr(config, "encoder_config", config)
    if main == "input_features":
        return {main: _audio_features(encoder)}
    if main in ("input_values", "inputs"):
        return {main: noise(1, 8000)}
    if main == "pixel_values":
        takes_text = "input_ids" in inspect.signature(model.forward).parameters
        return {main: _pixels(getattr(config, "vision_config", encoder))} | ({"input_ids": ids} if takes_text else {})
    if hasattr(model, "get_text_features") and hasattr(config, "vision_config") and not model.can_generate():
        return {"input_ids": ids, "pixel_values": _pixels(config.vision_config)}  # CLIP's two towers
    return {"input_ids": ids}


def _limits(model: Any, most_tokens: int) -> tuple[int, int]:
    """The size of the vocabulary, and how many tokens to use."""
    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or 1 << 20
    return getattr(text, "vocab_size", None) or 2, min(most_tokens, max(4, positions - 2))


def example_inputs(model: Any, tokenizer_file: Place, text: str | None) -> ExampleInput:
    """`model` is the skeleton without any adapter."""
    vocabulary, length = _limits(model, _MOST_GIVEN_TOKENS if text else _MOST_TOKENS)
    real = _token_ids(tokenizer_file, text or TEXT)[:length]
    if len(real) > 1 and max(real) < vocabulary:
        return _example(model, real, is_text=True)
    return _example(model, [(3 + 2 * n) % min(vocabulary, 23) for n in range(min(length, 8))], is_text=False)


def witness_input(model: Any) -> ExampleInput:
    """An input that is long enough for RoPE settings to matter, and needs no tokenizer.

    Special tokens lie at either end of a vocabulary, so it takes none from there.
    """
    vocabulary, length = _limits(model, _WITNESS_TOKENS)
    ordinary = range(vocabulary // 8, vocabulary // 2)
    return _example(model, random.Random(0).choices(ordinary, k=length), is_text=False)


def _example(model: Any, tokens: list[int], *, is_text: bool) -> ExampleInput:
    text, ids = model.config.get_text_config(), torch.tensor([tokens])
    inputs = _main_inputs(model, ids)
    accepted = inspect.signature(model.forward).parameters
    settings = {"use_cache": False} if model.can_generate() and {"use_cache", "kwargs"} & accepted.keys() else {}
    text_tokens = len(tokens) if is_text and "input_ids" in inputs else 0
    if not model.config.is_encoder_decoder:
        is_text_alone = is_text and model.can_generate() and inputs.keys() == {"input_ids"}
        return ExampleInput(inputs | settings, ids[0, 1:] if is_text_alone else None, text_tokens=text_tokens)
    if not type(model).__name__.endswith("ForSequenceClassification"):
        inputs["decoder_input_ids"] = ids[:, :8]
    elif isinstance(eos := getattr(text, "eos_token_id", None), int):
        ids[0, -1] = eos  # where an encoder-decoder reads its classes
    return ExampleInput(inputs | settings, text_tokens=text_tokens)


def image_inputs(model: Any) -> list[ExampleInput]:
    """Calls of `get_image_features`, in the forms that vision towers take. Empty if there is no tower."""
    vision = getattr(model.config, "vision_config", None)
    if vision is None or not hasattr(model, "get_image_features") or model.main_input_name == "pixel_values":
        return []
    # Older releases want the caller to pass some of the config's own settings.
    arguments = inspect.signature(model.get_image_features).parameters.values()
    known = vars(vision) | vars(model.config)
    settings = {item.name: known[item.name] for item in arguments if item.name in known and item.default is item.empty}
    return [ExampleInput(settings | image, method="get_image_features") for image in _images(model, vision)]


def _images(model: Any, vision: Any) -> list[dict[str, torch.Tensor]]:
    if (merge := getattr(vision, "spatial_merge_size", None)) and hasattr(vision, "temporal_patch_size"):
        width = getattr(vision, "in_channels", 3) * vision.temporal_patch_size * vision.patch_size**2
        side = 2 * merge
        return [{"pixel_values": noise(side * side, width), "image_grid_thw": torch.tensor([[1, side, side]])}]
    pixels = _pixels(vision)
    sizes = torch.tensor([pixels.shape[-2:]])
    if grids := getattr(model.config, "image_grid_pinpoints", None):  # an overview, then the tiles of one grid
        tiles = grids[0][0] * grids[0][1] // int(sizes.prod())
        return [{"pixel_values": pixels.expand(1, 1 + tiles, -1, -1, -1), "image_sizes": torch.tensor(grids[:1])}]
    return [
        {"pixel_values": pixels},
        {"pixel_values": pixels, "image_sizes": sizes},
        {"pixel_values": pixels[None]},
    ]
