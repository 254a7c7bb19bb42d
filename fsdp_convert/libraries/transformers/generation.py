"""A short greedy continuation of a prompt."""

from contextlib import suppress
from typing import Any

import torch

from fsdp_convert.libraries.building import quietly

_NEW_TOKENS = 16


def continue_text(model: Any, prompt: str, folder: str, device: torch.device, trust_remote_code: bool) -> str:
    from transformers import AutoTokenizer, GenerationConfig

    with torch.no_grad(), quietly():
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        stops = tokenizer.eos_token_id
        with suppress(OSError):  # there may be no generation config
            stops = GenerationConfig.from_pretrained(folder).eos_token_id or stops
        ids = tokenizer(prompt, return_tensors="pt").input_ids.to(device)
        greedy = {"max_new_tokens": _NEW_TOKENS, "do_sample": False, "num_beams": 1, "eos_token_id": stops}
        tokens = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **greedy)[0]
    start = 0 if model.config.is_encoder_decoder else ids.shape[1]
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))
