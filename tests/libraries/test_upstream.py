"""Where the converter must do as transformers does. Each test fails if the library changes what is relied on."""

import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.skeleton.bench import IDS, STACK, TOKENS, Bench, edit_json, untie_head
from tests.training import models
from tests.training.assertions import tensors_on_disk


@pytest.mark.parametrize("has_own_config", [False, True])
def test_a_config_is_read_as_the_type_that_auto_config_chooses(tmp_path, has_own_config):
    window = {"head_dim": 8, "sliding_window": 3, "layer_types": ["full_attention", "sliding_attention"]}
    config = tf.MinistralConfig(**TOKENS | STACK | window, num_key_value_heads=1)
    bench = Bench(tmp_path).publish(models.randomized(tf.MinistralForCausalLM(config)))
    edit_json(bench.base / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    live = bench.train(tf.AutoModelForCausalLM)
    if has_own_config:
        fsdp_convert.save_config(live, bench.checkpoint, witness=True)
    bench.convert(live, strict=True, verify="full")
    [line] = bench.written("conversion.json")["usage"]
    exec(line.format(output=repr(str(bench.output))), printed := {"transformers": tf})
    loaded = fsdp_convert.load_model(bench.checkpoint, base=bench.base, device="cpu")
    for model in (printed["model"], loaded, tf.AutoModelForCausalLM.from_pretrained(bench.output)):
        torch.testing.assert_close(model(IDS).logits, live(IDS).logits)


@pytest.mark.parametrize("is_fused", [False, True])
def test_experts_keep_the_form_that_a_base_without_a_head_has_on_disk(tmp_path, is_fused):
    """No name of the base's can be reused, so transformers must reverse just the conversions that it is handed."""
    bench = Bench(tmp_path).publish(backbone := models.mixtral().model)
    if is_fused:
        bench.replace_base_weights(backbone.state_dict())
    bench.convert(live := bench.train(tf.MixtralForCausalLM))
    bench.assert_gives(live)
    wanted = {f"model.{name}" for name in tensors_on_disk(bench.base)} | {"lm_head.weight"}
    assert tensors_on_disk(bench.output).keys() == wanted


def test_a_broken_tie_leaves_a_flag_that_the_forward_pass_reads(tmp_path):
    """Switch Transformers scales its logits by the flag, which only its bytecode shows."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 37, "num_heads": 2, "num_experts": 2, "decoder_start_token_id": 1}
    depths = {"num_layers": 2, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    config = tf.SwitchTransformersConfig(**TOKENS | sizes | depths)
    bench = Bench(tmp_path).publish(models.randomized(tf.SwitchTransformersForConditionalGeneration(config)))
    bench.convert(live := untie_head(bench.train()))
    bench.assert_gives(live)
    assert bench.written()["tie_word_embeddings"] is True


def test_experts_that_transformers_cannot_fuse_are_refused_with_its_reason(tmp_path):
    bench = Bench(tmp_path).publish(models.mixtral())
    state, key = tensors_on_disk(bench.base), "model.layers.1.block_sparse_moe.experts.1.w2.weight"
    with pytest.raises(fsdp_convert.ModelError, match=r"layers\.1\.\S*experts\.0\.w2.*experts\.down_proj \(\w+Error"):
        bench.convert(state | {key: state[key][:, :-1].contiguous()}, frozen_from_base=True)
