"""One part of a composite model, trained alone, and composite models saved without their frozen parts."""

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.libraries.training import moved
from tests.skeleton.bench import IDS, STACK, TOKENS, Bench, qwen2_vl
from tests.training import models
from tests.training.assertions import assert_same_tensors, note_text


def omni():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = TOKENS | STACK | {"num_key_value_heads": 1, "rope_parameters": rope}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "d_model": 8, "output_dim": 16}
    vision = {"depth": 1, "hidden_size": 8, "num_heads": 2, "out_hidden_size": 16, "intermediate_size": 8}
    thinker = {"text_config": text, "audio_config": audio, "vision_config": vision, "vision_start_token_id": 30}
    return tf.Qwen2_5OmniForConditionalGeneration(
        tf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    )


def test_the_thinker_of_an_omni_model_converts_alone(tmp_path):
    bench = Bench(tmp_path).publish(whole := omni())
    live = moved(whole.thinker)
    bench.convert(live, verify="tensors")
    assert_same_tensors(type(live).from_pretrained(bench.output).state_dict(), live.state_dict())


def test_lora_on_a_part_merges_into_that_parts_weights(tmp_path):
    bench = Bench(tmp_path).publish(whole := omni())
    live = moved(
        peft.get_peft_model(whole.thinker, peft.LoraConfig(r=2, lora_alpha=6, target_modules=["up_proj"])), 0.1
    )
    bench.convert(dict(peft.get_peft_model_state_dict(live)), lora_alpha=6, merge=True, verify="tensors")
    merged = live.merge_and_unload()
    assert_same_tensors(type(merged).from_pretrained(bench.output).state_dict(), merged.state_dict(), tolerance=1e-6)


def test_the_language_model_of_a_vision_model_converts_alone(tmp_path):
    bench = Bench(tmp_path).publish(whole := models.llava())
    live = moved(whole.model.language_model)
    bench.convert(live)
    torch.testing.assert_close(tf.AutoModel.from_pretrained(bench.output)(IDS)[0], live(IDS)[0])


@pytest.mark.parametrize("frozen", ["model.visual.", "model.visual.patch_embed.", "lm_head."])
def test_frozen_parts_that_were_not_saved_are_named_and_filled_only_on_request(tmp_path, frozen):
    bench = Bench(tmp_path).publish(live := qwen2_vl())
    live.get_submodule(frozen[:-1]).requires_grad_(False)
    saved = {name: tensor for name, tensor in moved(live).state_dict().items() if not name.startswith(frozen)}
    with pytest.raises(fsdp_convert.ModelError, match=f"{frozen}.*--frozen-from-base"):
        bench.convert(saved)
    assert frozen in note_text(bench.convert(saved, frozen_from_base=True), "frozen-from-base")
    bench.assert_gives(live)
