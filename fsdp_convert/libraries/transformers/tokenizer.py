"""A saved tokenizer, loaded and tried as its user will."""

from contextlib import suppress
from typing import Any

from fsdp_convert.libraries.building import quietly
from fsdp_convert.libraries.transformers.probe import TEXT


def load_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    with quietly():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def stop_tokens(folder: str) -> list[int]:
    """The ids at which `generate` stops, if a generation config names them."""
    from transformers import GenerationConfig

    stops = None
    with suppress(OSError), quietly():
        stops = GenerationConfig.from_pretrained(folder).eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or ())


def round_trips(tokenizer: Any) -> bool:
    """Whether an English text, or else a word of its own vocabulary, survives encoding and decoding.

    Case, spaces and punctuation are ignored, since many tokenizers normalise them.
    """

    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    def decoded(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True))

    with quietly():
        words = [decoded([tokenizer.vocab_size * eighth // 8]) for eighth in range(1, 8) if tokenizer.vocab_size]
        texts = filter(letters, [TEXT, *words])
        return any(
            letters(decoded(tokenizer.encode(text, add_special_tokens=False))) == letters(text) for text in texts
        )
