"""A saved tokenizer, loaded and tried as its user will, alone and on a prompt."""

from contextlib import suppress
from typing import Any

import torch

from fsdp_convert.libraries.building import quietly
from fsdp_convert.libraries.example_input import call_library
from fsdp_convert.libraries.transformers.inputs import TEXT

_NEW_TOKENS = 16


def load_tokenizer(folder: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    with quietly():
        return call_library(AutoTokenizer.from_pretrained, folder, trust_remote_code=trust_remote_code)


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


def continue_text(prompt: str, folder: str, trust_remote_code: bool, model: Any, device: torch.device) -> str:
    """A short greedy continuation, with the tokenizer in `folder`."""
    tokenizer = load_tokenizer(folder, trust_remote_code)
    stops = stop_tokens(folder) or tokenizer.eos_token_id
    with torch.no_grad(), quietly():
        ids = _encoded(tokenizer, prompt).to(device)
        greedy = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1, "eos_token_id": stops}
        tokens = call_library(model.generate, input_ids=ids, attention_mask=torch.ones_like(ids), **greedy)[0]
    start = 0 if model.config.is_encoder_decoder else ids.shape[1]
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))


def _encoded(tokenizer: Any, prompt: str) -> torch.Tensor:
    """The prompt as a user's turn if there is a chat template, unless it already holds special tokens."""
    text = prompt
    markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if tokenizer.chat_template and not any(marker in prompt for marker in markers):
        turn = [{"role": "user", "content": prompt}]
        rendered = call_library(tokenizer.apply_chat_template, turn, add_generation_prompt=True, tokenize=False)
        text = rendered if prompt.strip() in rendered else prompt  # some templates take only lists of parts
    ids: torch.Tensor = call_library(tokenizer, text, add_special_tokens=text is prompt, return_tensors="pt").input_ids
    return ids
