"""torchtitan's models. Their GPU attention kernels, which have no weights, are replaced by plain attention."""

import importlib
import inspect
import sys
from functools import partial
from unittest import mock

import torch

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

MLA = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": HEAD, "v_head_dim": 6}
PLAIN_ROPE = {"rope_scaling": {"rope_type": "default", "rope_theta": THETA}}
CONFIGS = {
    "llama3": partial(config, "llama"),
    "qwen3": partial(config, "qwen3"),
    "qwen3_moe": partial(
        config, "qwen3_moe", num_experts=EXPERTS, num_experts_per_tok=2, moe_intermediate_size=8, norm_topk_prob=True
    ),
    "deepseek_v3": partial(
        config,
        "deepseek_v3",
        **MLA,
        num_key_value_heads=HEADS,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        first_k_dense_replace=1,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.0,
    ),
    # The experts are square, as in the released models, so that no shape shows a missed transpose.
    "gpt_oss": partial(
        config, "gpt_oss", intermediate_size=WIDTH, num_local_experts=EXPERTS, num_experts_per_tok=2, **PLAIN_ROPE
    ),
    "llama4": partial(
        config,
        "llama4_text",
        intermediate_size=88,
        intermediate_size_mlp=88,
        num_local_experts=2,
        use_qk_norm=False,
        interleave_moe_layer_step=2,
        attn_temperature_tuning=False,
    ),
}


def _attend(q, k, v, scale=None):
    """Causal attention over `[..., heads, tokens, head size]`, with the log of each softmax's denominator."""
    k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _kernel_of_0_2(q, k, v, scale=None, return_lse=False, **_):
    output, lse = _attend(q, k, v, scale)
    return (output, lse) if return_lse else output


def _kernel(q, k, v, scale=None, out_transform=None, **_):
    output, lse = _attend(*(tensor.transpose(-3, -2) for tensor in (q, k, v)), scale)
    output = output.transpose(-3, -2)
    return out_transform(output, lse.mT) if out_transform else output


def _with_kernel(model, kernel):
    for name, module in model.named_modules():
        if name.endswith("inner_attention") and not hasattr(module, "inner_attention"):
            module.forward = kernel
    return model


def _in_float32(forward):
    """The experts cast to bfloat16 for a GPU kernel, which would hide small errors."""

    def grouped(inputs, weights, offs, **_):
        ends = offs.tolist()
        rows = [inputs[start:end] @ weight for start, end, weight in zip([0, *ends], ends, weights)]
        return torch.cat([*rows, inputs.new_zeros(len(inputs) - ends[-1], weights.shape[-1])])

    def histc(indices, bins, **_):  # the CPU's does not take integers
        return torch.bincount(indices, minlength=bins)

    def run(model, ids):
        kernels = mock.patch.multiple(torch, _grouped_mm=grouped, histc=histc)
        with mock.patch.object(torch.Tensor, "bfloat16", lambda self: self), kernels:
            return forward(model, ids)

    return run


def version_0_2():
    from torch.nn.attention.flex_attention import BlockMask
    from torchtitan.models import deepseek_v3, gpt_oss, llama3, llama4, qwen3
    from torchtitan.models.moe import MoEArgs, utils

    utils.generate_permute_indices = partial(utils.generate_permute_indices, use_cpu=True)
    deepseek_v3.DeepSeekV3ModelArgs.moe_impl = "standard"  # the trainer copies it from the job's config
    sizes = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "vocab_size": VOCAB, "max_seq_len": 64}
    sizes |= {"norm_eps": EPSILON, "rope_theta": THETA}
    grouped = sizes | {"n_kv_heads": KV_HEADS}
    moe = partial(MoEArgs, num_experts=EXPERTS, top_k=2, route_norm=True, score_before_experts=False)
    softmax = partial(moe, score_func="softmax", num_shared_experts=0)
    qwen = partial(qwen3.Qwen3ModelArgs, **grouped, head_dim=HEAD, hidden_dim=HIDDEN)
    unscaled = llama3.model.args.RoPEScalingArgs(scaling_factor=1.0)
    models = {
        "llama3": llama3.Transformer(
            llama3.TransformerModelArgs(
                **grouped, multiple_of=HIDDEN, ffn_dim_multiplier=0.25, rope_scaling_args=unscaled
            )
        ),
        "llama4": llama4.Transformer(
            llama4.TransformerModelArgs(
                **grouped, multiple_of=8, auto_scale_hidden_dim=False, moe_args=MoEArgs(num_experts=2)
            )
        ),
        "qwen3_moe": qwen3.Qwen3Model(qwen(moe_enabled=True, moe_inter_dim=8, moe_args=softmax())),
        "deepseek_v3": deepseek_v3.DeepSeekV3Model(
            deepseek_v3.DeepSeekV3ModelArgs(**sizes, **MLA, inter_dim=HIDDEN, moe_inter_dim=8, moe_args=moe())
        ),
        "gpt_oss": gpt_oss.GptOssModel(
            gpt_oss.GptOssModelArgs(
                **grouped, head_dim=HEAD, moe_inter_dim=WIDTH, rope_factor=1.0, moe_args=softmax(gate_bias=True)
            )
        ),
    }
    models["gpt_oss"].float()  # its head is made in bfloat16
    masks = {"gpt_oss": dict.fromkeys(("basic_mask", "sliding_window_mask"), mock.Mock(BlockMask))}
    for name, model in models.items():
        forward = _in_float32(lambda model, ids, name=name: model(ids, attention_masks=masks.get(name)))
        yield name, Live(CONFIGS[name](), _with_kernel(model, _kernel_of_0_2), forward)


def _call(function, **offered):
    """Call with those arguments that this version takes."""
    return function(**{name: offered[name] for name in inspect.signature(function).parameters if name in offered})


def _model_config(name: str, is_0_4: bool):
    from torchtitan.models import common

    package = name.removesuffix("_moe")
    flavors = importlib.import_module(f"torchtitan.models.{package}{'.flavors' * is_0_4}")
    rope = common.ComplexRoPE if name in ("llama3", "deepseek_v3") else common.CosSinRoPE
    sizes = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": KV_HEADS, "head_dim": HEAD}
    sizes |= {"hidden_dim": WIDTH if name == "gpt_oss" else HIDDEN, "moe_hidden_dim": 8, "num_experts": EXPERTS}
    sizes |= {"top_k": 2, "load_balance_coeff": None, "attn_backend": "flex"}
    sizes |= {"enable_sp": False, "enable_ep": False} if is_0_4 else {"moe_comm_backend": "standard"}
    sizes["rope"] = _call(rope.Config, dim=HEAD, theta=THETA, max_seq_len=64, max_context_length=64)
    if name == "deepseek_v3":
        score = flavors.Sigmoid.Config() if is_0_4 else "sigmoid"
        own = MLA | {"n_dense_layers": 1, "mscale": 1.0, "dense_hidden_dim": HIDDEN, "num_shared_experts": 1}
        own |= {"router_top_k": 2, "router_score_func": score, "router_route_norm": True}
        own |= {} if is_0_4 else {"non_blocking_capacity_factor": None}
        taken = inspect.signature(flavors.build_mla_moe_layers).parameters
        layers = flavors._build_dsv3_layers(**{key: value for key, value in (sizes | own).items() if key in taken})
    elif name == "gpt_oss":
        attention = partial(flavors._make_gptoss_attn_config, n_heads=HEADS, n_kv_heads=KV_HEADS, head_dim=HEAD)
        with mock.patch.object(flavors, "_make_gptoss_attn_config", attention):
            layers = _call(flavors._build_gptoss_layers, **sizes)
    else:
        layers = _call(getattr(flavors, f"_build_{name}_layers"), **sizes, fuse_qkv=True)
    classes = {
        "llama3": "Llama3Model",
        "qwen3": "Qwen3Model",
        "gpt_oss": "GptOssModel",
        "deepseek_v3": "DeepSeekV3Model",
    }
    return _call(
        getattr(flavors, classes[package]).Config,
        dim=WIDTH,
        vocab_size=VOCAB,
        max_context_length=64,
        tok_embeddings=common.Embedding.Config(num_embeddings=VOCAB, embedding_dim=WIDTH),
        norm=common.RMSNorm.Config(normalized_shape=WIDTH, eps=EPSILON),
        lm_head=common.Linear.Config(in_features=WIDTH, out_features=VOCAB),
        layers=layers,
    )


def _configured(is_0_4: bool, add_lora):
    forward = _in_float32(lambda model, ids: model(ids[0] if is_0_4 else ids))
    for name in ("llama3", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss"):
        yield name, Live(CONFIGS[name](), _with_kernel(_model_config(name, is_0_4).build(), _kernel), forward)
    adapted = add_lora(_model_config("llama3", is_0_4)).build()
    yield "llama3_lora", Live(CONFIGS["llama3"](), _with_kernel(adapted, _kernel), forward)


def version_0_3():
    from torchtitan.components.lora import LoRAConverter

    return _configured(False, LoRAConverter.Config(rank=RANK, alpha=ALPHA).build().convert)


def version_0_4():
    sys.modules["torchtitan.models.common.dist_moe.runtime"] = mock.MagicMock()  # it needs a newer torch
    from torchtitan.config.transform.lora import LoRATransform

    return _configured(True, LoRATransform(rank=RANK, alpha=ALPHA).transform)
