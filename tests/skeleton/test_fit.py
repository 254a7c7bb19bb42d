"""The class, sizes and prefix that a checkpoint's tensors prove, and the bases that they rule out."""

from functools import partial

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from fsdp_convert.errors import ModelError
from tests.skeleton.bench import STACK, TOKENS, Bench, bert, edit_json, gpt2, wav2vec2, whisper
from tests.skeleton.flat_config import resized_from_flat_base
from tests.training import models
from tests.training.assertions import assert_same_tensors, note_text, tensors_on_disk


@pytest.mark.sampled(8)
@pytest.mark.parametrize("rows", [80, 61])
@pytest.mark.parametrize(
    "build", [models.llama, models.tied_llama, models.t5, models.deberta, models.llava, bert, gpt2, whisper]
)
def test_resized_embeddings_set_the_vocabulary_size(tmp_path, build, rows):
    bench = Bench(tmp_path).publish(build())
    live = bench.train()
    live.resize_token_embeddings(rows, mean_resizing=False)
    report = bench.convert(live, tokenizer=bench.base)
    bench.assert_gives(live)
    bench.assert_named_like_the_base()
    assert str(rows) in note_text(report, "vocab-size", "correction")


@pytest.mark.skipif(not hasattr(tf, "Gemma4TextConfig"), reason="this transformers lacks Gemma 4")
def test_a_second_table_of_embeddings_is_resized_with_the_first(tmp_path):
    sizes = {"head_dim": 8, "global_head_dim": 8, "num_key_value_heads": 1, "hidden_size_per_layer_input": 4}
    config = tf.Gemma4TextConfig(**TOKENS | STACK | sizes, vocab_size_per_layer_input=models.VOCAB_SIZE)
    bench = Bench(tmp_path).publish(models.randomized(tf.Gemma4ForCausalLM(config)))
    (live := bench.train()).resize_token_embeddings(80, mean_resizing=False)
    bench.convert(live, tokenizer=bench.base)
    bench.assert_gives(live)


def test_a_flat_multimodal_config_stays_flat_when_resized(tmp_path):
    bench, live = resized_from_flat_base(tmp_path)
    bench.convert(live, tokenizer=bench.base)
    bench.assert_gives(live)
    assert bench.written()["vocab_size"] == 80
    assert "text_config" not in bench.written()


@pytest.mark.parametrize(
    ("build", "kind", "options"),
    [
        (models.llama, tf.LlamaForSequenceClassification, {"num_labels": 1}),
        (models.tied_llama, tf.LlamaForTokenClassification, {"num_labels": 7}),
        (models.llama, tf.LlamaModel, {}),
        (bert, tf.BertForSequenceClassification, {"num_labels": 3}),
        (bert, tf.BertForSequenceClassification, {"num_labels": 1}),
        (bert, tf.BertForTokenClassification, {"num_labels": 9}),
        (bert, tf.BertForQuestionAnswering, {}),
        (partial(bert, tf.BertModel), tf.BertForSequenceClassification, {}),
        (partial(bert, tf.BertModel), tf.BertForMaskedLM, {}),
        (partial(bert, tf.BertForTokenClassification, num_labels=4), tf.BertForSequenceClassification, {}),
        (partial(gpt2, tf.GPT2Model), tf.GPT2ForSequenceClassification, {"num_labels": 1}),
        (partial(gpt2, tf.GPT2Model), tf.GPT2LMHeadModel, {}),
        (models.t5, tf.T5EncoderModel, {}),
        (whisper, tf.WhisperForAudioClassification, {"num_labels": 5}),
        (partial(wav2vec2, tf.Wav2Vec2ForPreTraining), tf.Wav2Vec2ForCTC, {"vocab_size": 29}),
        (wav2vec2, tf.Wav2Vec2ForSequenceClassification, {"num_labels": 5}),
    ],
)
def test_the_class_is_the_one_that_was_trained(tmp_path, build, kind, options):
    bench = Bench(tmp_path).publish(build())
    live = bench.train(kind, **options)
    report = bench.convert(live, strict="vocab_size" not in options)
    bench.assert_gives(live)
    assert report.model_class == kind.__name__
    assert not kind.from_pretrained(bench.output, output_loading_info=True)[1]["unexpected_keys"]


def test_a_base_that_names_no_class_does_not_lend_its_old_head(tmp_path):
    bench = Bench(tmp_path).publish(bert())
    edit_json(bench.base / "config.json", without=("architectures",))
    live = bench.train(tf.BertForSequenceClassification)
    bench.convert(live)
    assert tensors_on_disk(bench.output).keys() == live.state_dict().keys()


def test_a_new_number_of_labels_replaces_the_old_names(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertForSequenceClassification, id2label={0: "no", 1: "yes"}))
    live = bench.train(num_labels=3, ignore_mismatched_sizes=True)
    bench.convert(live)
    bench.assert_gives(live)
    assert "yes" not in bench.written()["id2label"].values()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "net.backbone.", "model."])
def test_an_unknown_wrapper_is_found_by_matching(tmp_path, prefix):
    bench = Bench(tmp_path).publish(models.llama())
    live = bench.train()
    bench.convert({prefix + name: tensor for name, tensor in live.state_dict().items()}, strict=True)
    bench.assert_gives(live)


def test_a_tensor_outside_the_model_keeps_its_values(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live, head = bench.train(), {"v_head.summary.weight": torch.randn(1, 16), "v_head.summary.bias": torch.randn(1)}
    bench.convert(live.state_dict() | head)
    bench.assert_gives(live)
    assert_same_tensors(load_file(bench.output / "extra/v_head.safetensors"), head)


def _qwen3():
    return tf.Qwen3ForCausalLM(tf.Qwen3Config(**TOKENS | STACK, num_key_value_heads=1, head_dim=8))


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (partial(models.llama, num_hidden_layers=3), r"layers\.2"),
        (partial(models.llama, num_hidden_layers=1), r"layers\.1"),
        (partial(models.llama, hidden_size=32), r"\[67, 16\].*\[67, 32\]"),
        (partial(models.llama, intermediate_size=40), r"\[37, 16\].*\[40, 16\]"),
        (_qwen3, "q_norm"),
        (models.mixtral, "experts|gate"),
        (models.neox, "--base"),
        (gpt2, "--base"),
        (bert, "--base"),
    ],
)
def test_a_wrong_base_is_refused_with_the_tensors_that_disagree(tmp_path, build, phrase):
    bench = Bench(tmp_path).publish(build())
    with pytest.raises(ModelError, match=phrase):
        bench.convert(models.llama())
    assert not bench.output.exists()


def _flan_t5(bench):
    bench.publish(models.t5())
    edit_json(bench.base / "config.json", without=("scale_decoder_outputs",), tie_word_embeddings=False)


@pytest.mark.parametrize("publish", [lambda bench: bench.publish(models.llama()), _flan_t5], ids=["llama", "flan-t5"])
def test_a_missing_head_is_neither_filled_nor_taken_for_a_bare_model(tmp_path, publish):
    publish(bench := Bench(tmp_path))
    state = bench.train().state_dict()
    del state["lm_head.weight"]
    with pytest.raises(ModelError, match=r"lm_head\.weight.*--model-class"):
        bench.convert(state)


def test_the_bare_class_takes_a_checkpoint_without_its_head(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live = bench.train()
    bench.convert({f"model.{name}": value for name, value in live.model.state_dict().items()}, model_class="LlamaModel")
    bench.assert_gives(live.model)


def test_an_unknown_class_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    with pytest.raises(ModelError, match="LlamaForTea"):
        bench.convert(bench.train(), model_class="LlamaForTea")
