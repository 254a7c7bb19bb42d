"""The written config is the base's own JSON, changed only where the checkpoint knows better."""

import json

import pytest
import transformers as tf

from fsdp_convert.errors import ModelError
from tests.skeleton.bench import Bench, bert, edit_json
from tests.skeleton.flat_config import resized_from_flat_base
from tests.training import models
from tests.training.assertions import codes, note_text

LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}


def _old_llama(tmp_path) -> Bench:
    bench = Bench(tmp_path).publish(models.llama())
    old = {"rope_theta": 10000.0, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.40.0"}
    edit_json(bench.base / "config.json", without=("rope_parameters", "dtype"), custom_field=[1], **old)
    return bench


@pytest.mark.parametrize("has_own", [False, True])
def test_an_unchanged_config_is_the_base_s_field_for_field(tmp_path, has_own):
    bench = _old_llama(tmp_path)
    live = bench.train(use_cache=False)
    if has_own:
        live.config.save_pretrained(bench.checkpoint)
        edit_json(bench.checkpoint / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert not codes(bench.convert(live), "correction")
    assert bench.written() == json.loads((bench.base / "config.json").read_text())


def test_trained_rope_settings_are_written_in_the_base_s_spelling(tmp_path):
    bench = _old_llama(tmp_path)
    live = bench.train(rope_parameters=dict(LINEAR_ROPE))
    live.config.save_pretrained(bench.checkpoint)
    assert "rope_parameters" in note_text(bench.convert(live), "config-corrected")
    bench.assert_gives(live)
    config = bench.written()
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500.0, 4.0)
    assert "rope_parameters" not in config


def test_without_the_checkpoint_s_config_trained_rope_settings_are_lost(tmp_path):
    bench = _old_llama(tmp_path)
    bench.convert(live := bench.train(rope_parameters=dict(LINEAR_ROPE)))
    with pytest.raises(AssertionError):
        bench.assert_gives(live)


def test_a_flat_multimodal_config_takes_a_nested_one_s_changes(tmp_path):
    bench, live = resized_from_flat_base(tmp_path)
    live.config.save_pretrained(bench.checkpoint)
    bench.convert(live, tokenizer=bench.base)
    bench.assert_gives(live)
    assert "text_config" not in bench.written()


def test_label_names_come_from_the_checkpoint_s_config(tmp_path):
    bench = Bench(tmp_path).publish(bert())
    live = bench.train(tf.BertForSequenceClassification, id2label={0: "bad", 1: "fair", 2: "good"})
    live.config.save_pretrained(bench.checkpoint)
    bench.convert(live)
    bench.assert_gives(live)
    assert bench.written()["id2label"] == {"0": "bad", "1": "fair", "2": "good"}


def test_layers_that_the_checkpoint_s_config_dropped_do_not_come_back(tmp_path):
    bench = Bench(tmp_path).publish(models.llava())
    config = tf.AutoConfig.from_pretrained(bench.base)
    config.text_config.num_hidden_layers = 1
    live = bench.train(config=config)
    live.config.save_pretrained(bench.checkpoint)
    bench.convert(live)
    assert not type(live).from_pretrained(bench.output, output_loading_info=True)[1]["unexpected_keys"]


def test_the_checkpoint_s_config_makes_a_base_needless(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live = bench.train()
    live.config.save_pretrained(bench.checkpoint)
    bench.convert(live, base=None)
    bench.assert_gives(live)


def test_a_base_of_another_family_than_the_checkpoint_s_config_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(models.tied_qwen2())
    (live := models.llama()).config.save_pretrained(bench.checkpoint)
    with pytest.raises(ModelError, match=r"llama.*qwen2"):
        bench.convert(live)


def test_an_unknown_model_type_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    edit_json(bench.base / "config.json", model_type="llama9")
    with pytest.raises(ModelError, match=r"'llama9'.*--raw"):
        bench.convert(models.llama())
