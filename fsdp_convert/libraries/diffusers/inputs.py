"""A small input for each widely trained class of diffusers. A class without a row has no forward check."""

from collections.abc import Callable
from typing import Any

import torch

from fsdp_convert.libraries.example_input import noise

Inputs = dict[str, Any]
_GRID = 4  # patches along each side of an image
_TOKENS = _GRID**2  # of a text too, so that one table of positions fits either
_ONE = torch.ones(1)


def _pixels(config: Any) -> torch.Tensor:
    """An image that is large enough for each level to halve it."""
    side = max(8, 2 ** len(config.block_out_channels))
    return noise(1, config.in_channels, side, side)


def _latents(config: Any) -> torch.Tensor:
    side = _GRID * config.patch_size
    return noise(1, config.in_channels, side, side)


def _autoencoder(config: Any) -> Inputs:
    return {"sample": _pixels(config)}


def _unet(config: Any) -> Inputs | None:
    if config.class_embed_type or config.num_class_embeds:
        return None
    return {"sample": _pixels(config), "timestep": _ONE}


def _text_unet(config: Any) -> Inputs | None:
    """Stable Diffusion 1, 2 and XL. Other kinds of conditioning have no row."""
    inputs, width = _unet(config), config.cross_attention_dim
    is_plain = isinstance(width, int) and not config.encoder_hid_dim
    if inputs is None or not is_plain or config.addition_embed_type not in (None, "text_time"):
        return None
    if config.addition_embed_type:
        rest = config.projection_class_embeddings_input_dim - config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {"text_embeds": noise(1, rest), "time_ids": _ONE[None]}
    return inputs | {"encoder_hidden_states": noise(1, _TOKENS, width)}


def _controlnet(config: Any) -> Inputs | None:
    if inputs := _text_unet(config):
        side = inputs["sample"].shape[-1] * 2 ** (len(config.conditioning_embedding_out_channels) - 1)
        inputs["controlnet_cond"] = noise(1, config.conditioning_channels, side, side)
    return inputs


def _transformer(latents: torch.Tensor, text_width: int, **more: Any) -> Inputs:
    return {"hidden_states": latents, "encoder_hidden_states": noise(1, _TOKENS, text_width), "timestep": _ONE} | more


def _dit(config: Any) -> Inputs:
    return {"hidden_states": _latents(config), "timestep": _ONE, "class_labels": torch.tensor([0])}


def _pixart(config: Any) -> Inputs:
    sizes = {"resolution": torch.ones(1, 2), "aspect_ratio": _ONE[None]}
    width = config.caption_channels or config.cross_attention_dim
    return _transformer(_latents(config), width, added_cond_kwargs=sizes)


def _sana(config: Any) -> Inputs:
    guidance = {"guidance": _ONE} if config.get("guidance_embeds") else {}
    return _transformer(_latents(config), config.caption_channels, **guidance)


def _sd3(config: Any) -> Inputs:
    pooled = noise(1, config.pooled_projection_dim)
    return _transformer(_latents(config), config.joint_attention_dim, pooled_projections=pooled)


def _flux(config: Any) -> Inputs:
    positions = torch.zeros(_TOKENS, len(config.axes_dims_rope))
    patches = noise(1, _TOKENS, config.in_channels)
    inputs = _transformer(patches, config.joint_attention_dim, img_ids=positions, txt_ids=positions)
    if width := config.get("pooled_projection_dim"):
        inputs["pooled_projections"] = noise(1, width)
    if config.get("guidance_embeds"):
        inputs["guidance"] = _ONE
    return inputs


def _qwen_image(config: Any) -> Inputs | None:
    if config.get("zero_cond_t") or config.get("use_additional_t_cond"):
        return None
    patches, mask = noise(1, _TOKENS, config.in_channels), torch.ones(1, _TOKENS, dtype=torch.bool)
    shapes = [[(1, _GRID, _GRID)]]
    return _transformer(patches, config.joint_attention_dim, encoder_hidden_states_mask=mask, img_shapes=shapes)


def _z_image(config: Any) -> Inputs:
    image, text = noise(config.in_channels, 1, 8, 8), noise(_TOKENS, config.cap_feat_dim)
    return {"x": [image], "t": _ONE, "cap_feats": [text]}


def _wan(config: Any) -> Inputs | None:
    if config.image_dim:
        return None
    frames, height, width = config.patch_size
    return _transformer(noise(1, config.in_channels, frames, _GRID * height, _GRID * width), config.text_dim)


def _ltx_video(config: Any) -> Inputs:
    patches, mask = noise(1, _TOKENS, config.in_channels), torch.ones(1, _TOKENS)
    sizes = {"num_frames": 1, "height": _GRID, "width": _GRID}
    return _transformer(patches, config.caption_channels, encoder_attention_mask=mask, **sizes)


# Each function takes the model's config, and gives None for a variant that needs further inputs.
EXAMPLE_INPUTS: dict[str, Callable[[Any], Inputs | None]] = {
    "AutoencoderKL": _autoencoder,
    "AutoencoderKLFlux2": _autoencoder,
    "VQModel": _autoencoder,
    "UNet2DModel": _unet,
    "UNet2DConditionModel": _text_unet,
    "ControlNetModel": _controlnet,
    "DiTTransformer2DModel": _dit,
    "PixArtTransformer2DModel": _pixart,
    "SanaTransformer2DModel": _sana,
    "SD3Transformer2DModel": _sd3,
    "FluxTransformer2DModel": _flux,
    "Flux2Transformer2DModel": _flux,
    "ChromaTransformer2DModel": _flux,
    "QwenImageTransformer2DModel": _qwen_image,
    "ZImageTransformer2DModel": _z_image,
    "WanTransformer3DModel": _wan,
    "LTXVideoTransformer3DModel": _ltx_video,
}
