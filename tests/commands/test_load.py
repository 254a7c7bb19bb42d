"""`load_model`: a live model straight from the shards, alone and across ranks."""

import json

import peft
import pytest
import torch
import transformers as tf
from torch.distributed.tensor import DTensor

from fsdp_convert import ConversionError, load_model
from tests.distributed.launcher import launch
from tests.training import models
from tests.training.assertions import assert_same_logits, assert_same_tensors
from tests.training.synthetic import write_trainer_checkpoint

IDS = torch.tensor([[1, 5, 9, 13]])
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}


def load(trained, **options):
    given = {"base": trained.base, "device": "cpu", "lora_alpha": trained.lora and trained.lora["lora_alpha"]}
    return load_model(trained.checkpoint, **given | options)


def saved(model, folder):
    """The checkpoint and the base of a model that no recipe trains."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder / "base")
    return write_trainer_checkpoint(model.state_dict(), folder / "checkpoint"), folder / "base"


@pytest.mark.parametrize("name", ["llama-full", "mixtral", "t5-added-tokens"])
def test_the_model_is_the_one_that_was_trained(case, name):
    model = load(case(name))
    assert type(model) is case(name).model_class
    assert not model.training
    assert_same_tensors(model.state_dict(), case(name).state())
    assert_same_logits(case(name), model)


@pytest.mark.parametrize(("name", "is_tied"), [("qwen-tied", True), ("dcp-tied-diverged", False)])
def test_a_tie_holds_unless_training_broke_it(case, name, is_tied):
    model = load(case(name))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert_same_logits(case(name), model)


@pytest.mark.parametrize(
    ("choice", "dtype"), [("auto", torch.bfloat16), ("keep", torch.float32), ("float16", torch.float16)]
)
def test_master_weights_take_the_chosen_dtype(case, choice, dtype):
    trained = case("llama-mixed-precision")
    model = load(trained, dtype=choice)
    assert model.config.dtype == dtype
    assert_same_tensors(model.state_dict(), {name: tensor.to(dtype) for name, tensor in trained.state().items()})


def xglm():
    """Its positions are a computed table, which must have the dtype of the embeddings."""
    sizes = {"d_model": 16, "ffn_dim": 37, "num_layers": 1, "attention_heads": 2, "max_position_embeddings": 32}
    return models.randomized(tf.XGLMForCausalLM(tf.XGLMConfig(vocab_size=67, **sizes)))


@pytest.mark.parametrize(("make", "dtype"), [(xglm, "bfloat16"), (models.t5, "float16")])
def test_in_16_bits_it_is_the_model_that_from_pretrained_gives(tmp_path, make, dtype):
    (live := make()).save_pretrained(tmp_path / "live")
    expected = type(live).from_pretrained(tmp_path / "live", dtype=getattr(torch, dtype))
    checkpoint, base = saved(live, tmp_path)
    model = load_model(checkpoint, base=base, dtype=dtype, device="cpu")
    assert_same_tensors(model.state_dict(), expected.state_dict())
    assert torch.equal(model(IDS, labels=IDS).logits, expected(IDS, labels=IDS).logits)


@pytest.mark.parametrize(("value", "phrase"), [(1e6, "overflow float16"), (float("nan"), "NaN")])
def test_values_that_are_not_finite_are_refused(tmp_path, value, phrase):
    live = models.llama()
    live.lm_head.weight.data[3, 3] = value
    checkpoint, base = saved(live, tmp_path)
    with pytest.raises(ConversionError, match=rf"lm_head\.weight.*{phrase}"):
        load_model(checkpoint, base=base, dtype="float16", device="cpu")


@pytest.mark.parametrize("name", ["neox-lora-train", "lora-added-tokens"])
def test_an_adapter_comes_as_a_peft_model_or_merged(case, name):
    model, merged = load(case(name)), load(case(name), merge=True)
    assert isinstance(model, peft.PeftModel)
    assert type(merged) is case(name).model_class
    assert_same_logits(case(name), model)
    assert_same_logits(case(name), merged)


def test_an_adapter_on_a_16_bit_base_is_not_rounded(case):
    model = load(case("lora-bf16-base"))
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert_same_tensors(peft.get_peft_model_state_dict(model), case("lora-bf16-base").adapter_state())
    assert model(IDS).logits.isfinite().all()


def test_the_generation_config_is_the_bases(case, tmp_path):
    trained = case("llama-full").copy(tmp_path)
    (trained.base / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6}))
    assert load(trained).generation_config.temperature == 0.6


def use_sharded(trained, device="cpu"):
    load(trained, device=device)  # a second call must find the process group fit for use
    model = load(trained, device=device)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    tokens = model.generate(input_ids=IDS.to(model.device), **GREEDY).cpu()
    assert_same_logits(trained, model)
    return held, tokens


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["qwen-tied", "neox-lora-train", "mixtral", "t5-added-tokens"])
def test_under_torchrun_each_rank_holds_a_shard_of_a_model_that_runs(case, tmp_path, name):
    trained = case(name)
    live = trained.load_adapter(trained.truth / "adapter") if trained.lora else trained.load(trained.truth / "model")
    shares, generated = zip(*launch([tmp_path] * 2, use_sharded, trained).succeeded().values)
    assert sum(shares) == sum(parameter.numel() for parameter in live.parameters())
    assert all(torch.equal(tokens, live.generate(input_ids=IDS, **GREEDY)) for tokens in generated)


def sharded_logits(checkpoint, base):
    with torch.no_grad():
        return load_model(checkpoint, base=base, device="cpu")(IDS).logits


@pytest.mark.slow
def test_layers_that_share_parameters_are_sharded_together(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    mamba = {"n_mamba_heads": 2, "mamba_d_state": 4, "chunk_size": 4, "adapter_rank": 2, "use_mamba_kernels": False}
    config = tf.Zamba2Config(vocab_size=67, num_hidden_layers=2, layers_block_type=["hybrid"] * 2, **sizes, **mamba)
    live = models.randomized(tf.Zamba2ForCausalLM(config)).eval()
    for logits in launch([tmp_path] * 2, sharded_logits, *saved(live, tmp_path)).succeeded().values:
        torch.testing.assert_close(logits, live(IDS).logits)


def refusal(trained):
    with pytest.raises(ConversionError) as caught:
        load(trained, base=None)
    return str(caught.value)


def test_under_torchrun_every_rank_gets_the_refusal(case, tmp_path):
    first, second = launch([tmp_path] * 2, refusal, case("llama-full")).succeeded().values
    assert first == second
    assert "--base" in first


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen-tied", "neox-lora-train"])
def test_the_model_loads_onto_a_gpu(case, name):
    model = load(case(name), device="cuda")
    assert all(tensor.is_cuda for tensor in [*model.parameters(), *model.buffers()])
    assert_same_logits(case(name), model)


@pytest.mark.gpu
def test_the_model_is_sharded_over_gpus(case, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    launch([tmp_path] * 2, use_sharded, case("qwen-tied"), "cuda").succeeded()
