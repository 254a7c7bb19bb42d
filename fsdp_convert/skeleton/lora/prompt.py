"""Prompt tuning, prefix tuning and P-tuning, which learn inputs for the model in place of its weights."""

from fsdp_convert.checkpoint.adapters import PROMPT_PREFIX
from fsdp_convert.checkpoint.fates import Fate, Fates, Reason
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.peft.model import encode_prompt
from fsdp_convert.skeleton.fit import Fit
from fsdp_convert.tensors.lazy import Held, Lazy


def _beside_model(fit: Fit) -> dict[str, Lazy]:
    root = fit.prefix.removesuffix(PROMPT_PREFIX)
    return {key.removeprefix(root): tensor for key, tensor in fit.outside.items() if key.startswith(root)}


def _encoders(fit: Fit) -> dict[str, dict[str, Lazy]]:
    """The weights of each adapter's prompt encoder. Trainer saves none, but only the prompt that one gives."""
    encoders: dict[str, dict[str, Lazy]] = {}
    for key, tensor in _beside_model(fit).items():
        if key.startswith("prompt_encoder."):
            _, adapter, name = key.split(".", 2)
            encoders.setdefault(adapter, {})[name] = tensor
    return encoders


def prompt_names(fit: Fit) -> list[str]:
    return sorted(_encoders(fit))


def prompt_tensors(fit: Fit, name: str, config: Json, fates: Fates) -> dict[str, Lazy]:
    """The prompt as PEFT's file holds it."""
    stored, encoders = _beside_model(fit), _encoders(fit)
    if not encoders:
        return stored
    for other in encoders.keys() - {name}:
        fates.add(encoders[other].values(), Fate(Reason.OTHER_ADAPTER, other))
    fates.add((tensor for key, tensor in stored.items() if key.startswith("word_embeddings.")), Reason.DUPLICATE)
    weights = dict(encoders[name])
    tasks = {key: weights.pop(key) for key in list(weights) if key.startswith("prefix_task_")}
    if weights.keys() == {"embedding.weight"}:
        return {"prompt_embeddings": weights["embedding.weight"], **tasks}
    fates.add(weights.values(), Reason.PROMPT_ENCODER)
    return {"prompt_embeddings": Held(encode_prompt(fit.architecture.build(), config, weights))}
