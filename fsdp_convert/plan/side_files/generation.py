"""The output's generation config: the base's, with the tokens and settings that training changed."""

from typing import Any

from fsdp_convert.checkpoint.formats.damage import read_json
from fsdp_convert.messages import some
from fsdp_convert.skeleton.skeleton import Skeleton

_EOS = "eos_token_id"
_OTHER_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


def generation_config(skeleton: Skeleton, eos: int | None) -> dict[str, Any]:
    """`eos` is the tokenizer's. It is added to the stop tokens, as are those of the checkpoint's own configs."""
    place = skeleton.base.folder / "generation_config.json"
    document = read_json(place) if place.is_file() else {}
    own = skeleton.checkpoint.records.json("generation_config.json")
    text, changed = skeleton.architecture.text_settings, _changed_tokens(skeleton)
    stops = _as_list(document.get(_EOS, getattr(text, _EOS, None)))
    trained = [*_as_list(eos), *_as_list(own.get(_EOS)), *_as_list(changed.pop(_EOS, None))]
    added = [token for token in dict.fromkeys(trained) if token not in stops]
    document |= {key: token for key, token in changed.items() if document}
    if not own.get("_from_model_config"):
        document |= {key: value for key, value in own.items() if key not in (_EOS, "transformers_version", "use_cache")}
    if added and not document:
        document = {key: value for key in _OTHER_TOKENS if (value := getattr(text, key, None)) is not None}
    if added:
        skeleton.notes.add(
            "correction", "stop-tokens", f"stop tokens {stops} -> {added + stops} (the eos that was trained with)"
        )
    if added or (document and own and _EOS not in document):
        document[_EOS] = added + stops
    if skeleton.is_resized and (rows := skeleton.architecture.vocabulary):
        tokens = {
            key: _as_list(value) for key, value in document.items() if key.endswith(("_token_id", "suppress_tokens"))
        }
        if beyond := [key for key, ids in tokens.items() if any(isinstance(n, int) and n >= rows for n in ids)]:
            skeleton.notes.add(
                "warning",
                "token-out-of-range",
                f"generation_config.json has {some(beyond)} beyond the {rows} rows of the resized embeddings",
            )
    return document


def _changed_tokens(skeleton: Skeleton) -> dict[str, Any]:
    """The special tokens' ids in which the checkpoint's config differs from the base's."""
    architecture = skeleton.architecture
    old, new = architecture.as_saved(skeleton.base.plain_config).text_settings, architecture.text_settings
    tokens = {key: getattr(new, key, None) for key in (_EOS, *_OTHER_TOKENS)}
    return {key: token for key, token in tokens.items() if token not in (None, getattr(old, key, None))}


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list) else [tokens]
