"""Ties that held through training, and ties that it broke."""

import pytest

from tests.skeleton.bench import Bench, bert, edit_json, gpt2, untie_head, whisper
from tests.training import models
from tests.training.assertions import codes, note_text, tensors_on_disk


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_name_of_a_tied_tensor_is_enough(tmp_path, absent):
    bench = Bench(tmp_path).publish(models.tied_llama())
    live = bench.train()
    bench.convert({name: tensor for name, tensor in live.state_dict().items() if name != absent}, strict=True)
    bench.assert_gives(live)
    bench.assert_named_like_the_base()


def test_an_alias_that_the_base_stores_is_stored(tmp_path):
    bench = Bench(tmp_path).publish(model := models.tied_llama())
    bench.replace_base_weights(model.state_dict())
    bench.convert(bench.train())
    bench.assert_named_like_the_base()


@pytest.mark.parametrize("build", [models.tied_llama, bert, gpt2, models.deberta, whisper])
def test_a_broken_tie_is_undone_in_the_config(tmp_path, build):
    bench = Bench(tmp_path).publish(build())
    live = untie_head(bench.train())
    report = bench.convert(live, verify="full")
    bench.assert_gives(live)
    assert bench.written()["tie_word_embeddings"] is False
    assert "untied" in codes(report, "correction")


@pytest.mark.parametrize("without", [(), ("scale_decoder_outputs",)], ids=["version 5", "version 4"])
def test_a_broken_tie_leaves_the_flag_that_scales_the_logits_of_t5(tmp_path, without):
    bench = Bench(tmp_path).publish(models.t5())
    edit_json(bench.base / "config.json", without=without)
    live = untie_head(bench.train())
    report = bench.convert(live)
    bench.assert_gives(live)
    assert bench.written()["tie_word_embeddings"] is True
    assert "lm_head.weight" in note_text(report, "tie-broken", "warning")


@pytest.mark.parametrize(
    ("fields", "without"),
    [({"tie_word_embeddings": False}, ("scale_decoder_outputs",)), ({"scale_decoder_outputs": False}, ())],
    ids=["version 4", "version 5"],
)
def test_flan_t5_keeps_its_own_head(tmp_path, fields, without):
    bench = Bench(tmp_path).publish(untie_head(models.t5()))
    edit_json(bench.base / "config.json", without=without, **fields)
    live = bench.train()
    bench.convert(live, strict=True)
    bench.assert_gives(live)
    assert bench.written()["tie_word_embeddings"] is False
    assert not tensors_on_disk(bench.output)["lm_head.weight"].equal(live.shared.weight)
