"""Tiny random models and their tokenizer. No size divides by three, so the ranks' shards are uneven."""

import tokenizers
import torch
import transformers as tf

VOCAB_SIZE = 67
IMAGE_TOKEN = VOCAB_SIZE - 1
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{{ eos_token }}{% endfor %}"

_TOKENS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _TOKENS | _STACK | {"max_position_embeddings": 128}
_GROUPED = _TEXT | {"num_key_value_heads": 1}


def randomized(model: torch.nn.Module, seed: int = 0) -> torch.nn.Module:
    """Give every parameter its own values: norms of ones and biases of zeros would hide a swap."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = "norm" in name.lower() and name.endswith("weight")
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + is_scale)
    return model


def llama(**config) -> tf.PreTrainedModel:
    return randomized(tf.LlamaForCausalLM(tf.LlamaConfig(**_GROUPED | config)))


def tied_llama(**config) -> tf.PreTrainedModel:
    return llama(tie_word_embeddings=True, **config)


def tied_qwen2(**config) -> tf.PreTrainedModel:
    return randomized(tf.Qwen2ForCausalLM(tf.Qwen2Config(**_GROUPED | {"tie_word_embeddings": True} | config)))


def neox(**config) -> tf.PreTrainedModel:
    return randomized(tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**_TEXT | config)))


def mixtral(**config) -> tf.PreTrainedModel:
    experts = {"num_local_experts": 4, "intermediate_size": 40}  # grouped_mm wants rows of a multiple of 16 bytes.
    return randomized(tf.MixtralForCausalLM(tf.MixtralConfig(**_GROUPED | experts | config)))


def t5(**config) -> tf.PreTrainedModel:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 37, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    tokens = _TOKENS | {"decoder_start_token_id": 0}
    return randomized(tf.T5ForConditionalGeneration(tf.T5Config(**tokens | sizes | config)))


def deberta(**config) -> tf.PreTrainedModel:
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return randomized(tf.DebertaV2ForMaskedLM(tf.DebertaV2Config(**_TEXT | no_dropout | config)))


def llava() -> tf.PreTrainedModel:
    config = tf.LlavaConfig(
        text_config=tf.LlamaConfig(**_GROUPED),
        vision_config=tf.CLIPVisionConfig(**_STACK | {"num_hidden_layers": 1}, image_size=8, patch_size=4),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return randomized(tf.LlavaForConditionalGeneration(config))


def tokenizer() -> tf.PreTrainedTokenizerFast:
    """One token for each character, so that any English text can be encoded."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    characters = " .,abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
    vocabulary = {token: index for index, token in enumerate([*special.values(), *characters][:VOCAB_SIZE])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)
