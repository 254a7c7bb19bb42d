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


def sample_words(tokenizer: Any) -> list[str]:
    """A few ordinary tokens of its vocabulary, as text."""
    ids = [tokenizer.vocab_size * sixteenth // 16 for sixteenth in range(1, 16) if tokenizer.vocab_size]
    return list(filter(_letters, (tokenizer.decode([token], skip_special_tokens=True) for token in ids)))


def round_trips(tokenizer: Any, words: list[str]) -> bool:
    """Whether an English text, or else one of `words`, survives encoding and decoding."""

    def survives(text: str) -> bool:
        ids = tokenizer.encode(text, add_special_tokens=False)
        return _letters(tokenizer.decode(ids, skip_special_tokens=True)) == _letters(text)

    with quietly():
        return any(map(survives, [TEXT, *words]))


def template_fault(tokenizer: Any) -> str | None:
    """Why its chat template does not compile. A sound one may still refuse a conversation, or there may be none."""
    from jinja2 import TemplateSyntaxError

    with suppress(Exception), quietly():
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
        except TemplateSyntaxError as error:
            return str(error.message)
    return None


def _letters(text: str) -> str:
    """Many tokenizers normalise case, spaces and punctuation."""
    return "".join(filter(str.isalnum, text.casefold()))
