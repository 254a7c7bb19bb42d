"""What LoRA users turn on, and the models that they turn it on for."""

import peft
import transformers as tf

from tests.lora.runs import Scenario, lora
from tests.training import models

_TOKENS = {"vocab_size": models.VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": 16, "intermediate_size": 37, "num_hidden_layers": 2, "num_attention_heads": 2}
_ENDS = ["embed_tokens", "lm_head"]


def gpt2(model_class=tf.GPT2LMHeadModel):
    return models.randomized(model_class(tf.GPT2Config(**_TOKENS, n_embd=16, n_layer=2, n_head=2, n_positions=32)))


def bert():
    return models.randomized(tf.BertForPreTraining(tf.BertConfig(**_TOKENS | _STACK)))


def roberta():
    return models.randomized(tf.RobertaForMaskedLM(tf.RobertaConfig(**_TOKENS | _STACK)))


def vit():
    return models.randomized(tf.ViTForImageClassification(tf.ViTConfig(**_STACK, image_size=8, patch_size=4)))


def whisper():
    fields = {"layers": 1, "attention_heads": 2, "ffn_dim": 37}
    sides = {f"{side}_{field}": value for side in ("encoder", "decoder") for field, value in fields.items()}
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16}
    config = tf.WhisperConfig(**_TOKENS | sides | sizes, decoder_start_token_id=1, begin_suppress_tokens=None)
    return models.randomized(tf.WhisperForConditionalGeneration(config))


def gpt_oss():
    sizes = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8, "num_local_experts": 4}
    return models.randomized(tf.GptOssForCausalLM(tf.GptOssConfig(**_TOKENS | _STACK | sizes)))


def qwen_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    sizes = {"num_key_value_heads": 1, "shared_expert_intermediate_size": 20}
    return models.randomized(tf.Qwen2MoeForCausalLM(tf.Qwen2MoeConfig(**_TOKENS | _STACK | experts | sizes)))


def gemma():
    config = tf.Gemma3TextConfig(**_TOKENS | _STACK, num_key_value_heads=1, head_dim=8)
    return models.randomized(tf.Gemma3ForCausalLM(config))


def marian():
    fields = {"layers": 1, "attention_heads": 2, "ffn_dim": 37}
    sides = {f"{side}_{field}": value for side in ("encoder", "decoder") for field, value in fields.items()}
    model = tf.MarianMTModel(tf.MarianConfig(**_TOKENS | sides, d_model=16, decoder_start_token_id=0))
    model.final_logits_bias.normal_()
    return model


def siglip():
    return models.randomized(tf.SiglipVisionModel(tf.SiglipVisionConfig(**_STACK, image_size=8, patch_size=4)))


def _classifier(build, load_as, task="SEQ_CLS", labels=5, **fields):
    return Scenario(lora(task_type=task, **fields), build, load_as, {"num_labels": labels})


_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_GPT2 = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}

LORA = {
    "plain": Scenario(lora(task_type="CAUSAL_LM")),
    "named": Scenario(lora(modules_to_save=["embed_out", "lm_head"]), models.neox, adapter_name="__train__"),
    "dora": Scenario(lora(use_dora=True, target_modules="all-linear")),
    "rslora": Scenario(lora(use_rslora=True), needs_config=True),
    "rank-pattern": Scenario(lora(rank_pattern={"layers.0.self_attn.q_proj": 2, "v_proj": 7})),
    "alpha-pattern": Scenario(lora(alpha_pattern={"v_proj": 5}), needs_config=True),
    "some-layers": Scenario(lora(layers_to_transform=[1])),
    "bias-all": Scenario(lora(bias="all"), models.neox),
    "bias-lora-only": Scenario(lora(bias="lora_only"), models.neox),
    "lora-bias": Scenario(lora(lora_bias=True), models.neox),
    "saved-norms": Scenario(lora(modules_to_save=["input_layernorm", "norm"])),
    "saved-norms-and-biases": Scenario(lora(modules_to_save=["final_layer_norm"], bias="all"), models.neox),
    "saved-block": Scenario(lora(modules_to_save=["layers.1.mlp"])),
    "tied-saved-head": Scenario(lora(modules_to_save=["lm_head"]), models.tied_llama),
    "tied-saved-embedding": Scenario(lora(modules_to_save=["embed_tokens"]), models.tied_llama),
    "tied-saved-both": Scenario(lora(modules_to_save=_ENDS), models.tied_llama),
    "tied-kept": Scenario(lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), models.tied_llama),
    "resized-frozen": Scenario(vocab_size=80),
    "resized-saved": Scenario(lora(modules_to_save=_ENDS), vocab_size=80),
    "resized-saved-embedding": Scenario(lora(modules_to_save=["embed_tokens"]), vocab_size=80),
    "resized-adapted": Scenario(lora(target_modules=["q_proj", *_ENDS]), vocab_size=80),
    "resized-tied-frozen": Scenario(build=models.tied_llama, vocab_size=80),
    "resized-tied-saved": Scenario(lora(modules_to_save=_ENDS), models.tied_llama, vocab_size=80),
    "resized-tied-saved-head": Scenario(lora(modules_to_save=["lm_head"]), models.tied_llama, vocab_size=80),
    "resized-tied-saved-embedding": Scenario(lora(modules_to_save=["embed_tokens"]), models.tied_llama, vocab_size=80),
    "embedding": Scenario(lora(target_modules=["q_proj", "embed_tokens"])),
    "embedding-dora": Scenario(lora(target_modules=_ENDS, use_dora=True)),
    "tied-embedding": Scenario(lora(target_modules=["q_proj", "embed_tokens"]), models.tied_llama),
    "tied-head": Scenario(lora(target_modules=["q_proj", "lm_head"]), models.tied_llama),
    "tied-both": Scenario(lora(target_modules=_ENDS), models.tied_llama),
    "tied-both-kept": Scenario(lora(target_modules=["embed_tokens"], ensure_weight_tying=True), models.tied_llama),
    "tokens": Scenario(lora(trainable_token_indices=[30, 5, 66, 17, 18]), needs_config=True),
    "tokens-tied": Scenario(lora(trainable_token_indices=[30, 5, 66]), models.tied_llama, needs_config=True),
    "tokens-resized": Scenario(lora(trainable_token_indices=[67, 68]), vocab_size=69, needs_config=True),
    "gpt2": Scenario(lora(**_GPT2), gpt2),
    "gpt2-dora": Scenario(lora(**_GPT2, use_dora=True), gpt2),
    "gpt2-head": Scenario(lora(target_modules=["c_attn", "lm_head", "wte"]), gpt2),
    "gpt2-bare-base": Scenario(lora(**_GPT2, task_type="CAUSAL_LM"), lambda: gpt2(tf.GPT2Model), tf.GPT2LMHeadModel),
    "conv2d": Scenario(lora(target_modules=["projection"], modules_to_save=["classifier"]), vit),
    "conv2d-dora": Scenario(lora(target_modules=["projection"], use_dora=True), vit),
    "experts": Scenario(lora(target_modules=["q_proj"], target_parameters=_EXPERTS), models.mixtral),
    "experts-one": Scenario(lora(target_modules=[], target_parameters=_EXPERTS[1:]), models.mixtral),
    "experts-by-old-names": Scenario(lora(target_modules=["gate", "w1", "w2", "w3"]), models.mixtral),
    "experts-all-linear": Scenario(lora(target_modules="all-linear"), qwen_moe),
    "experts-shared-only": Scenario(lora(target_modules=r".*shared_expert\.(gate|up)_proj"), qwen_moe),
    "scaled-embedding": Scenario(lora(target_modules=["q_proj", "embed_tokens"]), gemma),
    "scaled-tokens": Scenario(lora(trainable_token_indices=[30, 5, 66]), gemma, needs_config=True),
    "torch-attention": Scenario(lora(target_modules=["head.attention", "q_proj"]), siglip, needs_config=True),
    "experts-transposed": Scenario(lora(target_modules=["q_proj"], target_parameters=_EXPERTS), gpt_oss),
    "vision-and-text": Scenario(
        lora(target_modules=["q_proj"], modules_to_save=["multi_modal_projector"]), models.llava
    ),
    "text-of-a-vlm": Scenario(lora(target_modules=r".*language_model.*\.q_proj"), models.llava),
    "t5": Scenario(lora(task_type="SEQ_2_SEQ_LM"), models.t5),
    "t5-resized": Scenario(lora(task_type="SEQ_2_SEQ_LM"), models.t5, vocab_size=80),
    "t5-saved-head": Scenario(lora(task_type="SEQ_2_SEQ_LM", modules_to_save=["lm_head"]), models.t5),
    "whisper": Scenario(lora(target_modules=["q_proj", "v_proj"]), whisper),
    "llama-classifier": _classifier(models.llama, tf.LlamaForSequenceClassification),
    "reward-model": _classifier(models.tied_qwen2, tf.Qwen2ForSequenceClassification, labels=1),
    "bert-classifier": _classifier(bert, tf.BertForSequenceClassification),
    "bert-tagger": _classifier(bert, tf.BertForTokenClassification, "TOKEN_CLS", bias="all"),
    "roberta-classifier": _classifier(roberta, tf.RobertaForSequenceClassification),
    "roberta-answers": _classifier(roberta, tf.RobertaForQuestionAnswering, "QUESTION_ANS", 2),
    "bare-llama": Scenario(lora(task_type="FEATURE_EXTRACTION"), load_as=tf.LlamaModel),
    "bare-bert": Scenario(lora(task_type="FEATURE_EXTRACTION"), bert, tf.BertModel),
    "pissa": Scenario(lora(init_lora_weights="pissa"), needs_config=True),
    "olora": Scenario(lora(init_lora_weights="olora"), needs_config=True),
}

_TARGETS = {"target_modules": ["q_proj", "v_proj"]}
OTHER_METHODS = {
    name: Scenario(config, adapter_name=adapter_name, needs_config=True)
    for name, config, adapter_name in [
        ("ia3", lambda: peft.IA3Config(modules_to_save=["lm_head"]), "default"),
        ("ia3-named", peft.IA3Config, "task"),
        ("loha", lambda: peft.LoHaConfig(r=2, alpha=5, **_TARGETS), "default"),
        ("lokr", lambda: peft.LoKrConfig(r=2, alpha=5, **_TARGETS), "default"),
        ("oft", lambda: peft.OFTConfig(oft_block_size=4, **_TARGETS), "default"),
        ("vera", lambda: peft.VeraConfig(r=4, **_TARGETS), "default"),
        ("adalora", lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, **_TARGETS), "default"),
        ("ln-tuning", peft.LNTuningConfig, "default"),
        ("tokens-alone", lambda: peft.TrainableTokensConfig(token_indices=[30, 5]), "default"),
    ]
}
