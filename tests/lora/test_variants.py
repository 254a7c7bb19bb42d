"""LoRA that is not PEFT's plain kind: variants with tensors of their own, other trainers' layers, and idle modules."""

from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import fsdp_convert
from fsdp_convert import ConversionError
from tests.lora.runs import ALPHA, STYLES, Scenario, lora
from tests.training import models
from tests.training.assertions import codes
from tests.training.versions import needs

REMOVED = "model.layers.1.self_attn.old_proj"


@pytest.mark.sampled(2)
@needs("peft", "0.22", "it has these variants")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("variant", ["Kasa", "Velora", "Monteclora"])
def test_a_variant_keeps_its_own_tensors(start, variant, style):
    settings = getattr(peft.tuners.lora.config, f"{variant}Config")()
    run = start(Scenario(lora(**{f"{variant.lower()}_config": settings})))
    checkpoint = run.save(style, config=True)
    adapter = run.convert(checkpoint, verify="full")
    run.assert_adapter(adapter)
    assert not codes(adapter, "warning")
    assert load_file(Path(adapter.output, "adapter_model.safetensors")).keys() == run.state().keys()
    run.assert_merged(run.convert(checkpoint, merge=True))
    with pytest.raises(ConversionError, match="--adapter-config"):
        run.convert(run.save(style))


def test_a_tensor_that_the_configs_layers_do_not_hold_is_refused(start):
    run = start()
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_diag"
    with pytest.raises(ConversionError, match="lora_diag"):
        run.convert(run.save(state=run.state() | {key: torch.ones(4)}, config=True))


@pytest.mark.parametrize("ending", [".0", ""])
def test_bare_factors_as_prime_rl_keeps_them(start, ending):
    run = start()
    state = {
        key.removeprefix("base_model.model.").replace(".base_layer", "").replace(".default.weight", ending): tensor
        for key, tensor in run.state("with-base").items()
    }
    checkpoint = run.save(state=state, optimizer=False)
    run.assert_adapter(run.convert(checkpoint))
    run.assert_merged(run.convert(checkpoint, merge=True))


@needs("peft", "0.22", "earlier versions cannot load each expert's factors")
def test_stacked_factors_on_prime_rls_experts(start):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
    config = tf.Qwen3MoeConfig(**sizes, vocab_size=models.VOCAB_SIZE, num_hidden_layers=1, num_attention_heads=4)
    run = start(Scenario(lora(target_modules=["q_proj"]), lambda: models.randomized(tf.Qwen3MoeForCausalLM(config))))
    run.model, mlp = run.untrained(), "model.layers.0.mlp"
    state = {key: tensor.clone() for key, tensor in run.model.state_dict().items() if mlp not in key}
    experts = run.model.get_submodule(f"{mlp}.experts")
    state[f"{mlp}.router.gate.weight"] = run.model.get_parameter(f"{mlp}.gate.weight").data
    for name, weight in zip(("w1", "w3", "w2"), (*experts.gate_up_proj.data.chunk(2, 1), experts.down_proj.data)):
        down, up = 0.1 * torch.randn(4, 2, weight.shape[2]), 0.1 * torch.randn(4, weight.shape[1], 2)
        parts = {name: weight.clone(), f"{name}_lora_A.0": down, f"{name}_lora_B.0": up}
        state |= {f"{mlp}.experts.{part}": tensor for part, tensor in parts.items()}
        weight += ALPHA / 2 * up @ down
    checkpoint = run.save(state=state, optimizer=False)
    run.assert_merged(run.convert(checkpoint, merge=True))
    run.assert_adapter(run.convert(checkpoint))


def _with_removed_module(run, style, up):
    """The base's files hold a module that its class no longer has, and training adapted it."""
    file, weight = run.base / "model.safetensors", torch.randn(16, 16)
    save_file(load_file(file) | {f"{REMOVED}.weight": weight}, file, {"format": "pt"})
    name = ".default" * (style == "with-base")
    parts = {f"lora_A{name}.weight": torch.randn(4, 16), f"lora_B{name}.weight": up}
    parts |= {"base_layer.weight": weight} if style == "with-base" else {}
    return run.save(state=run.state(style) | {f"base_model.model.{REMOVED}.{part}": t for part, t in parts.items()})


@pytest.mark.parametrize("style", STYLES)
def test_idle_lora_on_a_removed_module_is_skipped(start, style):
    run = start()
    checkpoint = _with_removed_module(run, style, torch.zeros(16, 4))
    adapter, merged = run.convert(checkpoint), run.convert(checkpoint, merge=True)
    run.assert_adapter(adapter)
    run.assert_same_outputs(run.model_class.from_pretrained(merged.output))
    assert sum(f"{REMOVED}.lora_" in key for key in merged.unused) == 2


def test_trained_lora_on_a_removed_module_is_refused_without_blaming_the_base(start):
    run = start()
    with pytest.raises(ConversionError, match=REMOVED) as refusal:
        run.convert(_with_removed_module(run, STYLES[0], torch.ones(16, 4)))
    assert "--base" not in str(refusal.value)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "spare"),
    [
        ("tokens", "trainable_tokens_original"),
        ("tokens-tied", "lm_head.token_adapter.trainable_tokens_delta"),
        ("tied-saved-both", "original_module"),
    ],
)
def test_a_spare_copy_keeps_the_step_only_if_it_has_values_of_its_own(start, name, spare):
    run = start(name)
    state = run.state("with-base") | {key: buffer for key, buffer in run.model.named_buffers() if spare in key}

    def only_in_checkpoint(state):
        checkpoint = run.save(state=state, config=True)
        output = run.convert(checkpoint, merge=True).output
        return fsdp_convert.verify(output, against=checkpoint, base=run.base).only_in_checkpoint

    usual = only_in_checkpoint(state)
    assert spare not in " ".join(usual)
    changed = only_in_checkpoint({key: tensor + 1 if spare in key else tensor for key, tensor in state.items()})
    assert len(changed) > len(usual)
