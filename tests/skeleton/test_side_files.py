"""Tokenizers, templates, stop tokens, processors and remote code."""

import json

import pytest
import torch
import transformers as tf

from fsdp_convert.errors import ModelError
from tests.skeleton.bench import IDS, Bench, edit_json, said
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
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
    carried = ["LICENSE.txt", "preprocessor_config.json", "processor_config.json"]
    for name in [*carried, "model.gguf", "training_args.bin", "notes.py"]:
        (bench.base / name).write_text("{}")
    bench.convert(bench.train())
    copied = [*carried, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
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
    assert "68 tokens, but the embeddings have 67 rows" in said(bench.convert(bench.train()), "warning")


def test_a_folder_without_a_tokenizer_is_refused_as_one(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    with pytest.raises(ModelError, match="holds no tokenizer files"):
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
