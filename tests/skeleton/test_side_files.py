"""Tokenizers, templates, stop tokens, processors and remote code."""

import codecs
import json
from contextlib import nullcontext

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert import CheckpointError, ModelError
from tests.skeleton.bench import IDS, Bench, edit_json
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, note_text, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint

REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({witness!r}).touch()


class DoubledConfig(transformers.LlamaConfig):
    model_type = "doubled"


class DoubledForCausalLM(transformers.LlamaForCausalLM):
    config_class = DoubledConfig

    def forward(self, input_ids, **options):
        result = super().forward(input_ids, **options)
        result.logits = 2 * result.logits
        return result
"""


def _chat_tokenizer():
    tokenizer = models.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[0]['content'] }}<end>"
    return tokenizer


def test_the_base_s_small_files_are_carried_and_its_other_weights_are_not(tmp_path):
    bench = Bench(tmp_path).publish(models.llava())
    passthrough = ["LICENSE.txt", "preprocessor_config.json", "processor_config.json"]
    for name in [*passthrough, "model.gguf", "training_args.bin", "notes.py"]:
        (bench.base / name).write_text("{}")
    bench.convert(bench.train())
    copied = [*passthrough, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    written = ["config.json", "generation_config.json", "model.safetensors", "conversion.json"]
    assert {file.name for file in bench.output.iterdir()} == {*copied, *written}
    assert all((bench.output / name).read_bytes() == (bench.base / name).read_bytes() for name in copied)


@pytest.mark.parametrize("place", ["run/checkpoint-2", "run", "elsewhere"])
def test_the_trained_tokenizer_brings_its_template_and_its_stop_token(tmp_path, place):
    bench = Bench(tmp_path).publish(models.llama())
    live, trained = bench.train(), _chat_tokenizer()
    live.resize_token_embeddings(len(trained), mean_resizing=False)
    trained.save_pretrained(tmp_path / place)
    bench.convert(live, tokenizer=tmp_path / place if place == "elsewhere" else None, strict=True)
    tokenizer = tf.AutoTokenizer.from_pretrained(bench.output)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a<end>"
    assert bench.written("generation_config.json")["eos_token_id"] == [trained.eos_token_id, 2]
    assert bench.written()["eos_token_id"] == trained.eos_token_id


@pytest.mark.parametrize(("published", "trained"), [(67, 72), (80, 68)], ids=["grown", "cut to its added tokens"])
def test_rows_that_the_base_s_tokenizer_cannot_reach_need_a_tokenizer(tmp_path, published, trained):
    bench = Bench(tmp_path).publish(models.llama(vocab_size=published))
    (live := bench.train()).resize_token_embeddings(trained, mean_resizing=False)
    with pytest.raises(ModelError, match="--tokenizer"):
        bench.convert(live)
    assert not bench.output.exists()
    fsdp_convert.convert(bench.checkpoint, base=bench.base, output=bench.output, tokenizer=bench.base, strict=True)
    bench.assert_gives(live)
    fsdp_convert.load_model(bench.checkpoint, base=bench.base, device="cpu")
    fsdp_convert.prepare_resume(bench.checkpoint, base=bench.base, output=tmp_path / "resume", weights_only=True)


def test_embeddings_resized_to_fit_the_base_s_tokenizer_need_no_other(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(vocab_size=80))
    (live := bench.train()).resize_token_embeddings(models.VOCAB_SIZE)
    assert "--tokenizer" in note_text(bench.convert(live, strict=True), "tokenizer-source")


def test_embeddings_cut_below_the_base_s_tokenizer_are_a_warning(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    (live := bench.train()).resize_token_embeddings(models.VOCAB_SIZE - 9)
    assert "tokenizer-too-large" in codes(bench.convert(live), "warning")


def test_a_base_s_own_disagreement_on_its_eos_is_left_alone(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(eos_token_id=5))
    models.tokenizer().save_pretrained(bench.checkpoint)
    assert str(bench.checkpoint) in note_text(bench.convert(bench.train()), "tokenizer-source")
    assert bench.written()["eos_token_id"] == 5


def test_the_base_s_stop_tokens_and_sampling_settings_are_kept(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    edit_json(bench.base / "generation_config.json", eos_token_id=[5, 2], do_sample=True, temperature=0.6)
    bench.convert(bench.train())
    assert bench.written("generation_config.json") == json.loads((bench.base / "generation_config.json").read_text())


def test_a_stop_token_is_found_in_the_files_of_an_old_tokenizer(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    bench.checkpoint.mkdir(parents=True)
    (bench.checkpoint / "tokenizer.model").write_bytes(b"pieces")
    (bench.checkpoint / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    (bench.checkpoint / "added_tokens.json").write_text('{"<end>": 66}')
    bench.convert(bench.train())
    assert bench.written("generation_config.json")["eos_token_id"] == [66, 2]


def test_a_processor_s_template_survives_a_tokenizer_saved_alone(tmp_path):
    bench = Bench(tmp_path).publish(models.llava())
    models.tokenizer().save_pretrained(bench.checkpoint)
    for folder in (bench.base, bench.checkpoint):
        (folder / "chat_template.jinja").unlink()
        edit_json(folder / "tokenizer_config.json", chat_template="for text")
    (bench.base / "chat_template.json").write_text('{"chat_template": "for images"}')
    bench.convert(bench.train())
    assert bench.written("chat_template.json") == {"chat_template": "for images"}


@pytest.mark.parametrize("place", ["run/checkpoint-2", "run", "elsewhere"])
def test_a_trained_processor_outranks_the_base_s(tmp_path, place):
    bench = Bench(tmp_path).publish(models.llava())
    models.tokenizer().save_pretrained(tmp_path / place)
    (bench.base / "preprocessor_config.json").write_text('{"size": 8}')
    (tmp_path / place / "preprocessor_config.json").write_text('{"size": 16}')
    bench.convert(bench.train(), tokenizer=tmp_path / place if place == "elsewhere" else None)
    assert bench.written("preprocessor_config.json") == {"size": 16}


def test_a_tokenizer_larger_than_the_embeddings_is_a_warning(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    _chat_tokenizer().save_pretrained(bench.checkpoint)
    assert "tokenizer-too-large" in codes(bench.convert(bench.train()), "warning")


def test_a_folder_without_a_tokenizer_is_refused_as_one(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    with pytest.raises(ModelError, match="--tokenizer"):
        bench.convert(bench.train(), tokenizer=tmp_path)


def test_remote_code_runs_only_when_trusted_and_is_carried(tmp_path, cli, monkeypatch):
    bench, witness = Bench(tmp_path).publish(models.llama()), tmp_path / "imported"
    live = bench.train()
    write_trainer_checkpoint(live.state_dict(), bench.checkpoint)
    (bench.base / "doubled.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "doubled.DoubledConfig", "AutoModelForCausalLM": "doubled.DoubledForCausalLM"}
    edit_json(bench.base / "config.json", model_type="doubled", architectures=["DoubledForCausalLM"], auto_map=classes)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    words = [bench.checkpoint, "--base", bench.base, "-o", bench.output, "--strict"]

    cli.inline(*words).refused("--trust-remote-code")
    assert not witness.exists()

    cli.inline(*words, "--trust-remote-code").succeeded()
    assert_same_tensors(tensors_on_disk(bench.output), live.state_dict())
    loaded = tf.AutoModelForCausalLM.from_pretrained(bench.output, trust_remote_code=True)
    torch.testing.assert_close(loaded(IDS).logits, 2 * live(IDS).logits)


def _write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_an_ordinary_repo_draws_no_word_about_its_files(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(), max_shard_size="8KB")
    _write(bench.base, dict.fromkeys(["README.md", ".gitattributes", "LICENSE"], b"text"))
    models.tokenizer().save_pretrained(bench.checkpoint)
    models.tokenizer().save_pretrained(bench.checkpoint.parent)
    assert not codes(bench.convert(bench.train())) & {"files-copied", "files-not-copied", "unused-tokenizer"}


def test_each_other_file_of_the_base_is_copied_or_named(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    needed = {"spk_dict.pt": b"voices", "custom_generate/generate.py": b"pass"}
    stale = dict.fromkeys(["original/params.json", "pytorch_model.bin", "trainer_state.json", "params.json"], b"{}")
    stale["best.pth"] = (bench.base / "model.safetensors").read_bytes()
    _write(bench.base, needed | stale)
    report = bench.convert(bench.train(), strict=True)
    assert {name: (bench.output / name).read_bytes() for name in needed} == needed
    assert not any((bench.output / name).exists() for name in stale)
    assert all(name in note_text(report, "files-copied") for name in needed)
    assert all(name.partition("/")[0] in note_text(report, "files-not-copied") for name in stale)


def test_a_base_tensor_that_the_class_has_no_place_for_is_named(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    assert "lm_head.weight" in note_text(
        bench.convert(bench.train(tf.LlamaForSequenceClassification)), "base-tensors-dropped"
    )


def _with_mtp(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(num_nextn_predict_layers=1))
    live, head = bench.train(), {"model.layers.2.shared_head.head.weight": torch.randn(models.VOCAB_SIZE, 4)}
    bench.replace_base_weights(tensors_on_disk(bench.base) | head)
    return bench, live


def test_a_trained_layer_that_the_class_does_not_load_is_kept_aside_for_resuming(tmp_path):
    bench, mtp = Bench(tmp_path).publish(models.llama()), {"mtp.proj.weight": torch.randn(4, 4)}
    write_trainer_checkpoint(bench.train().state_dict() | mtp, bench.checkpoint)
    bench.replace_base_weights(tensors_on_disk(bench.base) | mtp)
    fsdp_convert.prepare_resume(bench.checkpoint, base=bench.base, output=bench.output, weights_only=True)
    assert_same_tensors(load_file(bench.output / "extra/mtp.safetensors"), mtp)


def test_a_carried_layer_that_a_resize_leaves_behind_is_a_warning(tmp_path):
    bench, live = _with_mtp(tmp_path)
    live.resize_token_embeddings(80, mean_resizing=False)
    assert "shared_head.head.weight" in note_text(bench.convert(live, tokenizer=bench.base), "carried-vocabulary-stale")


@pytest.mark.parametrize("scheme", ["fp8", "awq"])
def test_the_mtp_layer_of_a_quantised_base_is_carried_or_is_a_warning(tmp_path, scheme):
    bench, live = _with_mtp(tmp_path)
    edit_json(bench.base / "config.json", quantization_config={"quant_method": scheme})
    warned = "quantised-layers-dropped" in codes(bench.convert(live), "warning")
    is_carried = "model.layers.2.shared_head.head.weight" in tensors_on_disk(bench.output)
    assert (is_carried, warned) == (scheme == "fp8", scheme == "awq")


def test_the_generation_config_follows_the_trained_config_s_tokens(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live = bench.train(pad_token_id=3, eos_token_id=9)
    live.config.save_pretrained(bench.checkpoint)
    bench.convert(live)
    written = bench.written("generation_config.json")
    assert (written["pad_token_id"], written["eos_token_id"]) == (3, [9, 2])


def test_the_base_s_processor_is_a_warning_if_training_changed_the_inputs(tmp_path):
    bench = Bench(tmp_path).publish(models.llava())
    (bench.base / "preprocessor_config.json").write_text("{}")
    live = bench.train(image_seq_length=3)
    live.config.save_pretrained(bench.checkpoint)
    assert "image_seq_length" in note_text(bench.convert(live), "processor-from-base")


def test_the_base_s_nested_processor_does_not_hide_a_trained_one(tmp_path):
    bench = Bench(tmp_path).publish(models.llava())
    _write(bench.base, {"processor_config.json": b'{"image_processor": {"size": 8}}'})
    _write(bench.checkpoint, {"preprocessor_config.json": b'{"size": 16}'})
    bench.convert(bench.train())
    assert bench.written("processor_config.json") == {"image_processor": {"size": 16}}


@pytest.mark.parametrize("remains", [None, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"])
def test_a_partial_tokenizer_is_completed_from_the_base_with_a_warning(tmp_path, remains):
    bench, trained = Bench(tmp_path).publish(models.llama()), models.tokenizer()
    trained.chat_template = "trained"
    trained.save_pretrained(bench.checkpoint)
    (bench.checkpoint / "tokenizer.json").unlink()
    _write(bench.checkpoint, {"tokenizer.json": remains} if remains else {})
    assert "tokenizer-incomplete" in codes(bench.convert(bench.train()), "warning")
    loaded = tf.AutoTokenizer.from_pretrained(bench.output)
    assert (loaded.get_vocab(), loaded.chat_template) == (trained.get_vocab(), "trained")


def test_a_template_or_a_vocabulary_saved_alone_joins_the_base_s_other_files(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    _write(bench.checkpoint, {"chat_template.jinja": b"trained"})
    _write(bench.checkpoint.parent, {"tokenizer.json": codecs.BOM_UTF8 + (bench.base / "tokenizer.json").read_bytes()})
    bench.convert(bench.train(), strict=True)
    loaded = tf.AutoTokenizer.from_pretrained(bench.output)
    assert (loaded.eos_token, loaded.chat_template) == ("</s>", "trained")


def test_a_tokenizer_in_an_unknown_place_is_named(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    _chat_tokenizer().save_pretrained(bench.checkpoint / "mine")
    assert "mine" in note_text(bench.convert(bench.train()), "unused-tokenizer", "warning")


@pytest.mark.parametrize(("target", "is_taken"), [("cache/blobs/ab/abcd", True), ("private/key", False)])
def test_a_tokenizer_may_link_into_the_hub_s_cache_and_nowhere_else(tmp_path, target, is_taken):
    bench = Bench(tmp_path).publish(models.llama())
    models.tokenizer().save_pretrained(bench.checkpoint)
    _write(tmp_path, {target: (link := bench.checkpoint / "tokenizer.json").read_bytes()})
    link.unlink()
    link.symlink_to(tmp_path / target)
    with nullcontext() if is_taken else pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        bench.convert(bench.train())
    assert (bench.output / "tokenizer.json").is_file() == is_taken


def test_a_tokenizer_from_transformers_5_is_spelled_as_the_base_s_from_version_4(tmp_path):
    bench, trained = Bench(tmp_path).publish(models.llama()), models.tokenizer()
    trained.save_pretrained(bench.checkpoint)
    edit_json(bench.base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    edit_json(
        bench.checkpoint / "tokenizer_config.json",
        tokenizer_class="TokenizersBackend",
        extra_special_tokens=["a"],
        image_token="b",
    )
    (bench.base / "tokenizer.model").write_bytes(b"pieces")
    bench.convert(bench.train())
    written, loaded = bench.written("tokenizer_config.json"), tf.AutoTokenizer.from_pretrained(bench.output)
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (written["additional_special_tokens"], written["extra_special_tokens"]) == (["a"], {"image_token": "b"})
    assert "a" in loaded.all_special_tokens
    assert loaded.image_token == "b"
    assert (bench.output / "tokenizer.model").read_bytes() == b"pieces"


def test_a_classifier_takes_its_padding_from_the_tokenizer(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(pad_token_id=None))
    live = bench.train(tf.LlamaForSequenceClassification, pad_token_id=0).eval()
    assert "pad-token-from-tokenizer" in codes(bench.convert(live, strict=True), "assumption")
    batch, loaded = torch.tensor([[5, 6, 7], [8, 9, 0]]), type(live).from_pretrained(bench.output)
    torch.testing.assert_close(loaded(batch).logits, live(batch).logits)


def test_a_classifier_with_no_padding_anywhere_is_a_warning(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(pad_token_id=None))
    edit_json(bench.base / "tokenizer_config.json", without=("pad_token",))
    (bench.base / "special_tokens_map.json").unlink(missing_ok=True)
    assert "no-pad-token" in codes(bench.convert(bench.train(tf.LlamaForSequenceClassification)), "warning")


def test_a_classifier_with_no_tokenizer_passes_strict(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(pad_token_id=None))
    for file in [*bench.base.glob("*token*"), *bench.base.glob("*.jinja")]:
        file.unlink()
    assert "no-pad-token" in codes(bench.convert(bench.train(tf.LlamaForSequenceClassification), strict=True), "note")


def test_a_pointer_in_place_of_the_base_s_vocabulary_is_named(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    _write(bench.base, {"tokenizer.json": b"version https://git-lfs.github.com/spec/v1\n"})
    assert "lfs-pointer" in codes(bench.convert(bench.train()), "warning")


def test_a_vocabulary_that_outnumbers_the_embeddings_is_a_warning(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    models.tokenizer().save_pretrained(bench.checkpoint)
    document = json.loads((file := bench.checkpoint / "tokenizer.json").read_text())
    document["model"]["vocab"]["far"] = 9999
    file.write_text(json.dumps(document))
    assert "tokenizer-too-large" in codes(bench.convert(bench.train()), "warning")
