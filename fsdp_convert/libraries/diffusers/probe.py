"""A small input for a diffusers model, found by changing one argument at a time until the model accepts them all."""

import inspect
import re
import time
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.diffusers.rehearsal import MOST_ELEMENTS, Rehearsal, hollow
from fsdp_convert.libraries.probe import Probe, noise

_GRID = 4  # patches along each side of an image that comes as a row of patches
_TOKENS = _GRID**2  # of a text too, so that one mask or table of positions fits either
_MOST_SECONDS = 10  # of this thread's processor time; nearly every search that succeeds takes under two
_USUAL_FEATURES = ("encoder_hidden_states", "pooled_projections")
_FEATURES = re.compile(r".*(hidden_states|embed|projection|latents|_cond$|_feats|text_).*")

Inputs = dict[str, Any]


def _settings(config: Json) -> dict[str, list[Any]]:
    """The usual values of the library's arguments that are no features, by a pattern for their names."""
    ones, one = torch.ones(1, _TOKENS), torch.ones(1)
    rest = (config.get("projection_class_embeddings_input_dim") or 0) - 6 * (config.get("addition_time_embed_dim") or 0)
    return {
        r"t|(\w+_)?(time|timesteps?)(_r|_ratio)?|fps|sigma": [one, one.long(), one[None]],
        r"guidance": [one if config.get("guidance_embeds") else None],
        r"\w*mask\w*": [ones.bool(), ones, ones.long(), torch.ones(1, 1, 8, 8)],
        r"class_labels": [torch.tensor([0])],
        r"(img|txt|position)_ids": [torch.zeros(*batch, _TOKENS, axes) for batch in ((), (1,)) for axes in (3, 4)],
        r"added_time_ids": [torch.ones(1, 3)],
        r"\w*input_ids": [ones.long()],
        r"img_shapes": [[[(1, _GRID, _GRID)]]],
        r"num_frames": [1],
        r"height|width": [_GRID],
        r"(original|target)_size|crop_coords": [torch.ones(1, 2)],
        r"added_cond_kwargs": [
            {"text_embeds": noise(1, max(1, rest)), "time_ids": torch.ones(1, 6)},
            {"resolution": torch.ones(1, 2), "aspect_ratio": one[None]},
        ],
    }


def _features(name: str, width: int, sides: Sequence[int]) -> Iterator[Any]:
    """A text or a row of patches, a vector, images, sounds and videos; then a text and a video as lists of one."""
    shapes: list[tuple[int, ...]] = [(width,)] if "pooled" in name else []
    shapes += [(_TOKENS, width)] + [(width,)] * (not name.endswith("hidden_states"))
    for side in sides if width <= 512 else ():  # a wider input has no pixels
        shapes += [(width, side, side), (width, side * side)]
        shapes += [shape for n in (1, 2) for shape in ((width, n, side, side), (n, width, side, side))]
    yield from (noise(1, *shape) for shape in shapes if prod(shape) <= MOST_ELEMENTS)
    yield from ([noise(*shape)] for shape in ((_TOKENS, width), (width, 1, sides[0], sides[0])) if width <= 4096)


class _Search:
    def __init__(self, model: torch.nn.Module, config: Json) -> None:
        self.model, self.deadline = hollow(model), time.thread_time() + _MOST_SECONDS
        parameters = inspect.signature(model.forward).parameters.values()
        self.parameters = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
        self.settings = _settings(config)
        counts = (config.get(key) for key in ("in_channels", "input_channels", "audio_channels", "latent_channels"))
        self.channels = next((count for count in counts if type(count) is int), 3)
        levels = config.get("block_out_channels")
        side = max(8, 2 ** len(levels)) if isinstance(levels, list | tuple) else 8
        self.sides = (side, 4 * side, 8 * side)

    def values(self, parameter: inspect.Parameter, widths: Sequence[int]) -> list[Any]:
        for pattern, values in self.settings.items():
            if re.fullmatch(pattern, parameter.name):
                return values
        if parameter.default is parameter.empty or (parameter.default is None and _FEATURES.fullmatch(parameter.name)):
            return [value for width in dict.fromkeys(widths) for value in _features(parameter.name, width, self.sides)]
        return []

    def rehearse(self, inputs: Inputs) -> Rehearsal:
        return Rehearsal(self.model, Probe(inputs), self.deadline)

    def improved(self, inputs: Inputs, best: Rehearsal) -> tuple[Inputs, Rehearsal]:
        """Try other values for each argument in turn, and keep those with which the model gets further."""
        for parameter in self.parameters:
            name, is_optional = parameter.name, parameter.default is not parameter.empty
            # Most optional features only switch on a branch, so one is added only if it takes the model to more layers.
            is_rare = is_optional and name not in (*inputs, *_USUAL_FEATURES) and _FEATURES.fullmatch(name)
            values = self.values(parameter, [*best.wanted_widths, self.channels])
            for value in [parameter.default] * (is_optional and name in inputs) + values:
                if best.is_accepted or time.thread_time() > self.deadline:
                    return inputs, best
                trial = self.rehearse(inputs | {name: value})
                if (trial.reach, 0 if is_rare else trial.calls) > (best.reach, best.calls):
                    inputs, best = inputs | {name: value}, trial
        return inputs, best

    def run(self) -> Inputs | None:
        required = [item for item in self.parameters if item.default is item.empty]
        inputs = {item.name: self.values(item, [self.channels])[0] for item in required}
        best, earlier = self.rehearse(inputs), None
        while best is not earlier and not best.is_accepted:
            earlier = best
            inputs, best = self.improved(inputs, best)
        return inputs if best.is_accepted else None


def find_probe(model: torch.nn.Module, config: Json) -> Probe | None:
    """`model` has its parameters on the meta device, and is of no use afterwards."""
    inputs = _Search(model, config).run()
    return None if inputs is None else Probe(inputs)
