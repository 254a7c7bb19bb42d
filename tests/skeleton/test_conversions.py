"""Names in memory and on disk, from either version of transformers."""

import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.skeleton.bench import Bench, bert, gpt2, qwen2_vl, wav2vec2, whisper
from tests.sweep.tiny import tiny_model
from tests.training import models
from tests.training.assertions import assert_same_tensors, note_text, tensors_on_disk

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("base_form", ["original", "memory", "no weights"])
@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("build", [models.mixtral, models.llava, models.neox, qwen2_vl])
def test_either_version_s_names_are_written_as_the_base_s(tmp_path, build, version, base_form):
    bench = Bench(tmp_path).publish(build(), save_original_format=base_form != "memory")
    live, names = bench.train(), tensors_on_disk(bench.base).keys()
    if base_form == "no weights":
        (bench.base / "model.safetensors").unlink()
    # Version 4 held a model in memory under the names that version 5 writes for a model made from scratch.
    scratch = build()
    scratch.load_state_dict(live.state_dict())
    scratch.save_pretrained(tmp_path / "old")
    bench.convert(tensors_on_disk(tmp_path / "old") if version == 4 else live, strict=True)
    bench.assert_gives(live)
    assert tensors_on_disk(bench.output).keys() == names


@pytest.mark.parametrize(
    ("build", "spellings"),
    [
        (gpt2, {"transformer.": ""}),
        (bert, {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}),
        (wav2vec2, {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}),
        (whisper, {}),
    ],
)
def test_an_old_base_s_spelling_is_kept(tmp_path, build, spellings):
    bench = Bench(tmp_path).publish(build())
    tensors = tensors_on_disk(bench.base)
    for new, old in spellings.items():
        tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    bench.replace_base_weights(tensors)
    live = bench.train()
    bench.convert(live, strict=True)
    bench.assert_gives(live)
    bench.assert_named_like_the_base()


def _with_vision_model(tensors):
    return {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("sharded", [True, False])
def test_a_late_version_4_vision_language_model_keeps_its_head(tmp_path, sharded):
    """From 4.52 on, its names in memory were neither those on disk nor those of version 5."""
    bench = Bench(tmp_path).publish(models.llava())
    bench.replace_base_weights(_with_vision_model(tensors_on_disk(bench.base)))
    live = bench.train()
    state = _with_vision_model(live.state_dict())
    if sharded:
        bench.convert(state, strict=True)
    else:
        bench.checkpoint.mkdir(parents=True)
        torch.save(state, bench.checkpoint / "pytorch_model_fsdp.bin")
        fsdp_convert.convert(bench.checkpoint, base=bench.base, output=bench.output, strict=True)
    bench.assert_gives(live)
    bench.assert_named_like_the_base()


@pytest.mark.parametrize("version", [4, 5])
def test_fused_experts_are_written_the_way_round_that_the_base_has_them(tmp_path, version):
    def turned(tensors):
        return {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}

    bench = Bench(tmp_path).publish(tiny_model("Qwen3VLMoeForConditionalGeneration"))
    bench.replace_base_weights(turned(tensors_on_disk(bench.base)))
    state = bench.train().state_dict()
    bench.convert(turned(state) if version == 4 else state)
    assert_same_tensors(tensors_on_disk(bench.output), turned(state))


def test_a_classifier_from_a_base_without_prefixes_gets_them(tmp_path):
    bench = Bench(tmp_path).publish(model := gpt2())
    bench.replace_base_weights(model.transformer.state_dict())
    live = bench.train(tf.GPT2ForSequenceClassification, num_labels=3)
    bench.convert(live, strict=True)
    assert_same_tensors(tensors_on_disk(bench.output), live.state_dict())


def test_tensors_that_only_the_base_holds_are_carried_but_stale_buffers_are_not(tmp_path):
    bench = Bench(tmp_path).publish(models.neox())
    live, drafter = bench.train(), torch.randn(4, 16)
    stale = {"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-torch.inf)}
    bench.replace_base_weights(tensors_on_disk(bench.base) | stale | {"mtp.proj.weight": drafter})
    report = bench.convert(live.state_dict() | stale)
    written = tensors_on_disk(bench.output)
    assert written["mtp.proj.weight"].equal(drafter)
    assert not stale.keys() & written.keys()
    assert "mtp.proj.weight" in note_text(report, "carried-from-base")
    assert [name for name in report.unused if name.endswith("masked_bias")]


def test_a_trained_copy_of_a_tensor_that_the_class_does_not_load_outranks_the_base_s(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live, trained = bench.train(), torch.randn(4, 16)
    bench.replace_base_weights(tensors_on_disk(bench.base) | {"model.mtp.weight": torch.zeros(4, 16)})
    bench.convert(live.state_dict() | {"model.mtp.weight": trained})
    assert tensors_on_disk(bench.output)["model.mtp.weight"].equal(trained)
