"""The models of OLMo-core, torchtune and LitGPT."""

from functools import partial

from tests.key_mappings.trainers.saving import (
    ALPHA,
    EPSILON,
    EXPERTS,
    HEAD,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    RANK,
    THETA,
    VOCAB,
    WIDTH,
    Live,
    config,
)

PLAIN_ROPE = {"rope_type": "default", "rope_theta": THETA}
GEMMA2 = {
    "query_pre_attn_scalar": HEAD,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "tie_word_embeddings": True,
}


def olmo_core():
    from olmo_core.nn.feed_forward import FeedForwardConfig
    from olmo_core.nn.moe import MoEConfig, MoERouterConfig, MoEType
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    like = partial(
        TransformerConfig.llama_like,
        d_model=WIDTH,
        vocab_size=VOCAB,
        n_layers=LAYERS,
        n_heads=HEADS,
        n_kv_heads=KV_HEADS,
        rope_theta=int(THETA),
        layer_norm_eps=EPSILON,
    )
    dense = partial(like, feed_forward=FeedForwardConfig(hidden_size=HIDDEN, bias=False))
    reordered = dense(qk_norm=True, block_name=TransformerBlockType.reordered_norm)
    yield "llama", Live(config("llama"), dense().build())
    yield "qwen3", Live(config("qwen3"), dense(qk_norm=True, use_head_qk_norm=True).build())
    yield "olmo2", Live(config("olmo2"), reordered.build())
    yield (
        "olmo3",
        Live(
            config("olmo3", rope_parameters=dict.fromkeys(("sliding_attention", "full_attention"), PLAIN_ROPE)),
            reordered.build(),
        ),
    )
    for kind in (MoEType.default, MoEType.dropless):
        experts = MoEConfig(name=kind, num_experts=EXPERTS, hidden_size=HIDDEN, router=MoERouterConfig(top_k=2))
        model = like(qk_norm=True, block_name=TransformerBlockType.moe_reordered_norm, feed_forward_moe=experts).build()
        for block in model.blocks.values():
            block.feed_forward_moe.experts.forward = partial(_every_expert, block.feed_forward_moe.experts.mlp, kind)
        yield f"flex_olmo_{kind}", Live(config("flex_olmo", num_experts=EXPERTS, num_experts_per_tok=2), model)


def _every_expert(mlp, kind, inputs, weights, indices, _):
    """Stands in for the GPU kernels that send tokens to experts: all experts see all tokens, and the router picks."""
    import torch

    tokens = inputs.reshape(-1, WIDTH)
    if kind == "default":
        outputs = mlp(tokens.expand(EXPERTS, -1, -1))
    else:
        mlp._gmm = None
        outputs = mlp(tokens.repeat(EXPERTS, 1), torch.full((EXPERTS,), len(tokens))).view(EXPERTS, -1, WIDTH)
    shares = tokens.new_zeros(len(tokens), EXPERTS).scatter(
        1, indices.view(len(tokens), -1), weights.view(len(tokens), -1)
    )
    return torch.einsum("te,etd->td", shares, outputs).view_as(inputs)


def torchtune():
    from torchtune.models.gemma import gemma
    from torchtune.models.gemma2 import gemma2
    from torchtune.models.llama3 import llama3, lora_llama3
    from torchtune.models.mistral import mistral
    from torchtune.models.phi3 import phi3
    from torchtune.models.qwen2 import lora_qwen2, qwen2

    sizes = {"vocab_size": VOCAB, "num_layers": LAYERS, "num_heads": HEADS, "num_kv_heads": KV_HEADS}
    sizes |= {
        "embed_dim": WIDTH,
        "intermediate_dim": HIDDEN,
        "max_seq_len": 64,
        "norm_eps": EPSILON,
        "rope_base": THETA,
    }
    lora = {"lora_attn_modules": ["q_proj", "k_proj", "output_proj"], "apply_lora_to_mlp": True}
    lora |= sizes | {"lora_rank": RANK, "lora_alpha": ALPHA}
    yield "llama", Live(config("llama"), llama3(**sizes))
    yield "llama_lora", Live(config("llama"), lora_llama3(**lora, apply_lora_to_output=True))
    yield "llama_dora", Live(config("llama"), lora_llama3(**lora, use_dora=True))
    yield "mistral", Live(config("mistral"), mistral(**sizes))
    yield "qwen2", Live(config("qwen2", tie_word_embeddings=True), qwen2(**sizes, tie_word_embeddings=True))
    yield "qwen2_lora", Live(config("qwen2"), lora_qwen2(**lora))
    yield "phi3", Live(config("phi3"), phi3(**sizes))
    yield "gemma", Live(config("gemma", tie_word_embeddings=True), gemma(**sizes, head_dim=HEAD))
    yield (
        "gemma2",
        Live(
            config("gemma2", **GEMMA2),
            gemma2(**sizes, head_dim=HEAD, hidden_capping_value=None, final_capping_value=1e4),
        ),
    )


def litgpt():
    from litgpt.config import Config
    from litgpt.model import GPT

    def model(name, **settings):
        sizes = {"padded_vocab_size": VOCAB, "vocab_size": VOCAB, "n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS}
        sizes |= {"n_query_groups": KV_HEADS, "head_size": HEAD, "intermediate_size": HIDDEN, "block_size": 64}
        return GPT(Config.from_name(name, **sizes | {"rope_base": THETA, "norm_eps": EPSILON} | settings))

    yield "llama", Live(config("llama"), model("Llama-2-7b-hf"))
    yield "mistral", Live(config("mistral"), model("Mistral-7B-v0.3"))
    yield "qwen2", Live(config("qwen2"), model("Qwen2.5-0.5B"))
    yield "qwen3", Live(config("qwen3"), model("Qwen3-0.6B"))
    yield "gemma", Live(config("gemma"), model("Gemma-2b"))
    uncapped = {"attention_scores_scalar": HEAD, "attention_logit_softcapping": None, "final_logit_softcapping": None}
    yield "gemma2", Live(config("gemma2", **GEMMA2 | {"tie_word_embeddings": False}), model("Gemma-2-2b", **uncapped))
    yield "gpt_neox", Live(config("gpt_neox", num_key_value_heads=HEADS), model("pythia-14m", n_query_groups=HEADS))
