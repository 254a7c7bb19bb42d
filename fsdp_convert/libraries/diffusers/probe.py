"""A small input for a diffusers model, found from its signature and config by trial on the meta device."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch

from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.probe import Probe, noise

_META = torch.device("meta")
_TOKENS = 4  # of the text that conditions the model
_MOST_TRIALS = 48
_TEXT_WIDTH = re.compile(r"(joint|cross)_attention_dim|(text|caption|cap_feat|context|encoder_hid)\w*_(dim|channels)")
_POOLED_WIDTH = re.compile(r"pooled_projection_dim|projection_class_embeddings_input_dim")


def find_probe(model: torch.nn.Module, config: Json) -> Probe | None:
    """`model` is on the meta device, where a wrong shape fails at no cost."""
    model.to(_META)
    parameters = [
        item for item in inspect.signature(model.forward).parameters.values() if item.kind < item.VAR_POSITIONAL
    ]
    for inputs in itertools.islice(_forms(parameters, config), _MOST_TRIALS):
        try:
            with _META:
                if Probe(inputs).outputs(model, _META):
                    return Probe(inputs)
        except Exception:
            continue
    return None


def _sizes(config: Json, pattern: re.Pattern[str]) -> list[int]:
    return list(dict.fromkeys(value for key, value in config.items() if pattern.fullmatch(key) and type(value) is int))


def _latents(config: Json) -> Iterator[torch.Tensor]:
    """An image, a video in both orders, a row of patches, and a sound."""
    levels = len(config.get("block_out_channels") or ())
    side = max(8, 2**levels)
    for channels in _sizes(config, re.compile(r"in(put)?_channels|latent_channels")) or [3]:
        for shape in (
            (channels, side, side),
            (16, channels),
            (channels, 1, side, side),
            (1, channels, side, side),
            (channels, 2, side, side),
            (2, channels, side, side),
            (channels, 16 * side),
        ):
            yield noise(1, *shape)


def _forms(parameters: list[inspect.Parameter], config: Json) -> Iterator[dict[str, Any]]:
    """The arguments without a default alone, and then with the optional ones that a model may well need."""
    widths = _sizes(config, _TEXT_WIDTH) or [0]
    pooled = next(iter(_sizes(config, _POOLED_WIDTH)), 0)
    for is_generous, width, latent in itertools.product((False, True), widths, list(_latents(config))):
        text = noise(1, _TOKENS, width) if width else None
        usual: dict[str, Any] = {
            r"timesteps?": torch.tensor([1]),
            r"encoder_hidden_states": text,
            r"pooled_projections?": noise(1, pooled) if pooled else None,
            r"img_ids": torch.zeros(16, 3),
            r"txt_ids": torch.zeros(_TOKENS, 3),
            r"guidance": torch.ones(1) if config.get("guidance_embeds") else None,
        }
        if is_generous:
            usual[r"encoder\w*_mask"] = torch.ones(1, _TOKENS)
            usual[r"class_labels"] = torch.tensor([0])
            usual[r"controlnet_cond"] = latent
            if text is not None and (size := config.get("projection_class_embeddings_input_dim")):
                rest = size - 6 * (config.get("addition_time_embed_dim") or 0)
                usual[r"added_cond_kwargs"] = {"text_embeds": noise(1, max(1, rest)), "time_ids": torch.ones(1, 6)}
        inputs: dict[str, Any] = {parameters[0].name: latent}
        for parameter in parameters[1:]:
            value = next((value for pattern, value in usual.items() if re.fullmatch(pattern, parameter.name)), None)
            if value is not None or parameter.default is parameter.empty:
                inputs[parameter.name] = value
        yield inputs
