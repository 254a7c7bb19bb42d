"""What a training script does before it trains. It runs on every rank, in the case's folder."""

from collections.abc import Callable

import peft
import torch
import torch.distributed as dist
import transformers as tf

from tests.training import models
from tests.training.versions import IN_FLOAT32

Start = Callable[[], torch.nn.Module]


def pretrained(
    build: Start = models.llama,
    *,
    folder: str = "base",
    dtype: torch.dtype = torch.float32,
    load_as: type[tf.PreTrainedModel] | None = None,
    **load_options,
) -> tf.PreTrainedModel:
    """Publish a model as the base, stored in `dtype`, and load it back in fp32."""
    model = build()
    if dist.get_rank() == 0:
        model.to(dtype).save_pretrained(folder)
        models.tokenizer().save_pretrained(folder)
    dist.barrier()
    return (load_as or type(model)).from_pretrained(folder, **IN_FLOAT32, **load_options)


def with_added_tokens(model: tf.PreTrainedModel, pad_to_multiple_of: int | None = 16) -> tf.PreTrainedModel:
    """Add three tokens. With padding, the embedding's rows match neither the base's config nor the tokenizer."""
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["<user>", "<assistant>", "<tool>"])
    if dist.get_rank() == 0:
        tokenizer.save_pretrained("tokenizer")
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of, mean_resizing=False)
    return model


def with_lora(model: tf.PreTrainedModel, adapter_name: str = "default", **config) -> peft.PeftModel:
    """Alpha is 3r, so that the usual guesses of r and 2r both give wrong logits."""
    defaults = {"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | config), adapter_name)
