"""The output as its user will use it: its tokenizer, its special tokens, and a classifier's padding."""

import pytest
import transformers as tf

import fsdp_convert
from tests.checks.outputs import passed
from tests.skeleton.bench import Bench, edit_json
from tests.training import models
from tests.training.assertions import codes


def _without_vocabulary(folder):
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")


def _pointer(folder):
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def _new_pad_token(folder):
    edit_json(folder / "tokenizer_config.json", pad_token="<fill>")


def _cut_template(folder):
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message")


def _other_eos(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="<unk>")


@pytest.mark.parametrize(
    ("spoil", "faults"),
    [
        (_without_vocabulary, {"tokenizer-empty", "tokenizer-unloadable"}),
        (_pointer, {"tokenizer-unloadable"}),
        (_new_pad_token, {"pad-out-of-range"}),
        (_cut_template, {"template-broken"}),
        (_other_eos, {"eos-does-not-stop"}),
    ],
)
def test_a_tokenizer_that_would_fail_its_user_is_a_warning(tmp_path, spoil, faults):
    bench = Bench(tmp_path).publish(models.llama())
    assert "tokenizer" in passed(bench.convert(bench.train(), strict=True))
    (bench.output / "conversion.json").unlink()
    spoil(bench.output)
    report = fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base)
    assert faults & codes(report, "warning") and "tokenizer" not in passed(report)


def test_a_quirk_of_the_bases_own_tokenizer_is_no_warning(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    _new_pad_token(bench.base)
    assert "pad-out-of-range" in codes(bench.convert(bench.train()), "note")


@pytest.mark.parametrize("spoil", [_without_vocabulary, _pointer])
def test_a_base_without_a_whole_tokenizer_does_not_pass_strict(tmp_path, spoil):
    bench = Bench(tmp_path).publish(models.llama())
    spoil(bench.base)
    with pytest.raises(fsdp_convert.ConversionError, match="tokenizer"):
        bench.convert(bench.train(), strict=True)


@pytest.mark.parametrize(("pad", "is_right"), [(0, True), (3, False)])
def test_a_classifier_is_run_on_a_padded_batch(tmp_path, pad, is_right):
    bench = Bench(tmp_path).publish(
        models.randomized(tf.LlamaForSequenceClassification(models.llama(pad_token_id=pad).config))
    )
    report = bench.convert(bench.train())
    assert ("padded batch" in passed(report)["forward"]) == is_right
    assert ("padding-mismatch" in codes(report, "warning")) != is_right
