"""Runs of Megatron-LM's own training code on CPU ranks: its arguments, model, optimizer and `save_checkpoint`."""

import os
import sys
import typing
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions
from safetensors.torch import save_file
from torch.distributed.device_mesh import DeviceMesh

from tests.key_mappings.trainers.saving import (
    EPSILON,
    EXPERTS,
    HEAD,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    LENGTH,
    THETA,
    VOCAB,
    WIDTH,
    StandIns,
    config,
)

_FLAGS = f"""
    --num-layers {LAYERS} --hidden-size {WIDTH} --ffn-hidden-size {HIDDEN} --num-attention-heads {HEADS}
    --group-query-attention --num-query-groups {KV_HEADS} --kv-channels {HEAD} --swiglu --disable-bias-linear
    --normalization RMSNorm --norm-epsilon {EPSILON} --position-embedding-type rope --rotary-base {THETA:.0f}
    --seq-length {LENGTH} --max-position-embeddings 64 --hidden-dropout 0 --attention-dropout 0
    --tokenizer-type NullTokenizer --vocab-size {VOCAB} --make-vocab-size-divisible-by 8 --mock-data
    --micro-batch-size 1 --train-iters 100 --lr 1e-3 --clip-grad 0 --save-interval 100
    --eval-iters 0 --eval-interval 100
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion
    --init-method-std 0.15 --weight-decay 0 --no-rope-fusion --no-one-logger --disable-jit-fuser
"""
_UNTIED = "--untie-embeddings-and-output-weights"
_MOE = f"""{_UNTIED} --qk-layernorm --num-experts {EXPERTS} --moe-router-topk 2 --moe-ffn-hidden-size {HIDDEN}
    --moe-token-dispatcher-type allgather --expert-model-parallel-size 2"""
_MOE_CONFIG = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": HIDDEN,
    "norm_topk_prob": True,
}
_FSDP = """--use-megatron-fsdp --ckpt-format fsdp_dtensor --data-parallel-sharding-strategy optim_grads_params
    --use-distributed-optimizer --calculate-per-token-loss --bf16 --grad-reduce-in-bf16"""


class Run(NamedTuple):
    model_type: str
    flags: str
    settings: dict = {}  # noqa: RUF012


RUNS = {
    "llama_tensor_parallel": Run("llama", f"{_UNTIED} --tensor-model-parallel-size 2 --bf16"),
    "qwen2_pipeline_tied": Run(
        "qwen2", "--add-qkv-bias --pipeline-model-parallel-size 2", {"tie_word_embeddings": True}
    ),
    "qwen3_interleaved": Run(
        "qwen3", f"{_UNTIED} --qk-layernorm --rotary-interleaved --use-distributed-optimizer --bf16"
    ),
    "qwen3_moe": Run("qwen3_moe", f"{_MOE} --use-distributed-optimizer --bf16", _MOE_CONFIG),
    "qwen3_moe_dense_first": Run(
        "qwen3_moe", f"{_MOE} --moe-layer-freq [0,1] --no-save-optim", _MOE_CONFIG | {"mlp_only_layers": [0]}
    ),
    "llama_fsdp": Run("llama", f"{_UNTIED} {_FSDP}"),
    "qwen3_moe_fsdp": Run("qwen3_moe", f"{_MOE} {_FSDP}", _MOE_CONFIG),
}

RELEASES = {"megatron-0.21.0": list(RUNS), "megatron-0.18.0": ["llama_tensor_parallel", "qwen3_moe"]}


def requirements(release: str) -> tuple[str, ...]:
    return f"megatron-core=={release.partition('-')[2]}", "einops", "--ignore-requires-python"


class _OnCpu(torch.overrides.TorchFunctionMode):
    """Megatron names the device "cuda" throughout."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.type and len(args) == 1:
            return func(*args).replace("torch.", "torch.cuda.")
        if func is torch.device and args[:1] == ("cuda",):
            return func("cpu")
        if func is torch.Tensor.record_stream:
            return None
        if func is torch.Tensor.to:
            args = tuple("cpu" if _is_gpu(each) else each for each in args)
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and "cuda" in str(device))


def _without_cuda() -> None:
    idle = "synchronize set_device manual_seed empty_cache current_stream default_stream stream Stream Event"
    for name in idle.split():
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.nvtx = mock.MagicMock()
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state = lambda *_, **__: torch.zeros(8, dtype=torch.uint8)
    torch.cuda.current_device, torch.cuda.device_count = lambda: 0, lambda: 1
    torch.cuda.is_current_stream_capturing = lambda: False
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda group, device_type, *args, **kwargs: from_group(group, "cpu", *args, **kwargs)
    _OnCpu().__enter__()


def save_run(case: str, installed: Path, folder: Path) -> None:
    """Runs on each rank. Megatron keeps its run in global variables, so each case needs new processes."""
    import torch._dynamo.config
    import torch._inductor.config  # before the stand-ins, since torch must not take one for triton

    os.environ["TORCH_COMPILE_DISABLE"], torch._dynamo.config.disable = "1", True
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "2" if "fsdp" in case else "1"
    sys.path.insert(0, str(installed))
    StandIns("triton").install()
    sys.modules["triton.backends.nvidia.compiler"] = None  # Megatron asks it what the GPU can do
    typing.override = typing_extensions.override  # Megatron asks for Python 3.12
    _without_cuda()
    from megatron.core import tensor_parallel
    from megatron.training import arguments, checkpointing, training

    tensor_parallel.random._set_cuda_rng_state = training.report_memory = mock.MagicMock()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    sys.argv = ["pretrain_gpt.py", *_FLAGS.split(), *RUNS[case].flags.split(), "--save", "run"]
    with mock.patch.object(arguments, "get_device_arch_version", return_value=9):
        args = arguments.parse_and_validate_args()
    models, optimizer, scheduler = _set_up_0_18(args) if "0.18" in installed.name else _set_up(args)
    for group in optimizer.param_groups if "fsdp" in case else ():
        for weight in group["params"]:
            weight.grad = torch.zeros_like(weight)
    optimizer.step()  # With gradients of zero this makes the optimizer's state, and moves no weight.
    checkpointing.save_checkpoint(100, models, optimizer, scheduler, 0)
    if dist.get_rank() == 0:
        config(RUNS[case].model_type, **RUNS[case].settings).save_pretrained("base")


def _set_up(args):
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, global_vars, initialize, training
    from megatron.training.models.gpt import GPTModelBuilder

    run = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_run_config(run)
    groups = initialize.initialize_megatron(allow_no_cuda=True, training=True, skip_dependency_compilation=True)
    build = GPTModelBuilder.build_model
    GPTModelBuilder.build_model = lambda *args, **kwargs: _probed(build(*args, **kwargs))
    return training.setup_model_and_optimizer(ModelType.encoder_or_decoder, cfg_container=run, pg_collection=groups)


def _set_up_0_18(args):
    from megatron.core.enums import ModelType
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.training import argument_utils, initialize, training

    def model(pre_process, post_process, **_):
        settings = argument_utils.core_transformer_config_from_args(args)
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(settings, False, normalization="RMSNorm")
        sizes = (args.padded_vocab_size, args.max_position_embeddings, pre_process, post_process)
        is_tied = not args.untie_embeddings_and_output_weights
        return _probed(
            GPTModel(
                settings, spec, *sizes, share_embeddings_and_output_weights=is_tied, position_embedding_type="rope"
            )
        )

    initialize._compile_dependencies = mock.MagicMock()
    initialize.initialize_megatron(allow_no_cuda=True)
    return training.setup_model_and_optimizer(model, ModelType.encoder_or_decoder)


@torch.no_grad()
def _probed(model: torch.nn.Module) -> torch.nn.Module:
    """Give the model weights that bfloat16 holds exactly, and record its logits in float32."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, VOCAB, (1, LENGTH), generator=generator)
    generator.manual_seed(model.decoder.layers[0].layer_number)
    for weight in model.parameters():
        noise = torch.randint(-3, 4, weight.shape, generator=generator) / 8 if weight.dim() == 1 else 0
        weight.copy_((weight * 8).round() / 8 + noise)
    dtype, model.config.params_dtype = model.config.params_dtype, torch.float32
    model.float().eval()
    if not model.pre_process:
        dist.recv(hidden := torch.empty(LENGTH, 1, WIDTH), 0)
        model.set_input_tensor(hidden)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    result = model(ids, torch.arange(LENGTH)[None], future, runtime_gather_output=True)
    if not model.post_process:
        dist.send(result.contiguous(), 1)
    elif dist.get_rank() == 1:
        save_file({"input_ids": ids, "logits": result[..., :VOCAB].contiguous()}, "logits.safetensors")
    model.config.params_dtype = dtype
    return model.to(dtype).train()
