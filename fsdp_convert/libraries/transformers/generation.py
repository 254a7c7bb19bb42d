"""A short greedy continuation of a prompt."""

from typing import Any

import torch

from fsdp_convert.libraries.building import quietly
from fsdp_convert.libraries.transformers.tokenizer import load_tokenizer, stop_tokens

_NEW_TOKENS = 16


def _encoded(tokenizer: Any, prompt: str) -> torch.Tensor:
    """The prompt as a user's turn if there is a chat template, unless it already holds special tokens."""
    text = prompt
    if tokenizer.chat_template and not any(token in prompt for token in _markers(tokenizer)):
        turn = [{"role": "user", "content": prompt}]
        rendered = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        text = rendered if prompt.strip() in rendered else prompt  # some templates take only lists of parts
    ids: torch.Tensor = tokenizer(text, add_special_tokens=text is prompt, return_tensors="pt").input_ids
    return ids


def _markers(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def continue_text(model: Any, prompt: str, folder: str, device: torch.device, trust_remote_code: bool) -> str:
    tokenizer = load_tokenizer(folder, trust_remote_code)
    stops = stop_tokens(folder) or tokenizer.eos_token_id
    with torch.no_grad(), quietly():
        ids = _encoded(tokenizer, prompt).to(device)
        greedy = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1, "eos_token_id": stops}
        tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **greedy)[0]
    start = 0 if model.config.is_encoder_decoder else ids.shape[1]
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))
