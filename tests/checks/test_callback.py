"""`SaveConfigCallback` and `save_config` save what they can of any model, and never raise."""

import json

import pytest
import torch
import transformers as tf
from torch.distributed.fsdp import fully_shard

import fsdp_convert
from fsdp_convert.libraries.witness import WITNESS_FILE
from tests.skeleton.bench import Bench, bert
from tests.training import models
from tests.training.ranks import run_on_ranks


def _read(file):
    return json.loads(file.read_text())


def _names(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_a_plain_module_gets_its_tokenizer_and_a_warning_for_the_witness(tmp_path, caplog):
    (tmp_path / "checkpoint-0").mkdir()
    arguments, module = tf.TrainingArguments(tmp_path, use_cpu=True), torch.nn.Linear(2, 2)
    module.config = {"width": 2}
    callback = fsdp_convert.SaveConfigCallback(witness=True)
    callback.on_save(arguments, tf.TrainerState(), None, model=module, processing_class=models.tokenizer())
    assert "tokenizer.json" in _names(tmp_path / "checkpoint-0")
    assert ["witness" in record.message for record in caplog.records] == [True]


def test_a_wrapper_gets_its_backbones_config_and_base(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertModel))
    wrapper = torch.nn.ModuleDict({"encoder": bench.train(), "head": torch.nn.Linear(16, 1)})
    fsdp_convert.save_config(torch.compile(wrapper), bench.checkpoint)
    assert _read(bench.checkpoint / "config.json")["architectures"] == ["BertModel"]
    assert (bench.checkpoint / "base_model.txt").read_text() == f"{bench.base.resolve()}\n"


def test_one_failure_does_not_stop_the_rest(tmp_path, caplog):
    model = models.llama()
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    (tmp_path / WITNESS_FILE).write_bytes(b"from an earlier save")
    fsdp_convert.save_config(model.train(), tmp_path, tokenizer=object(), witness=True)
    assert _names(tmp_path) == {"config.json", "generation_config.json"}
    assert model.training and "ZeroDivisionError" in caplog.text and "tokenizer" in caplog.text
    fsdp_convert.save_config(model, tmp_path / "config.json")
    assert "FileExistsError" in caplog.text


def _save_sharded_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("whole", device="cpu")
    for unit in (model[2].linear, model[0].auto_model):
        fully_shard(unit)
    fsdp_convert.save_config(model, "saved")


@pytest.mark.slow
def test_a_sentence_transformer_gets_its_modules_configs_and_no_weights(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    parts = pytest.importorskip("sentence_transformers.models")
    bench = Bench(tmp_path).publish(bert(tf.BertModel))
    modules = [parts.Transformer(str(bench.base)), parts.Pooling(16, "cls"), parts.Dense(16, 8)]
    library.SentenceTransformer(modules=modules, prompts={"query": "q: "}).save(str(tmp_path / "whole"))
    run_on_ranks(1, _save_sharded_sentence_transformer, cwd=tmp_path)
    for name in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json"):
        assert _read(tmp_path / "saved" / name) == _read(tmp_path / "whole" / name)
    assert _read(tmp_path / "saved/config_sentence_transformers.json")["prompts"]["query"] == "q: "
    assert _read(tmp_path / "saved/config.json")["architectures"] == ["BertModel"]
    assert not list((tmp_path / "saved").rglob("*.safetensors"))


def test_a_diffusers_model_gets_its_config(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.PriorTransformer(num_attention_heads=1, attention_head_dim=4, num_layers=1, embedding_dim=4)
    model.save_config(tmp_path / "own")
    fsdp_convert.save_config(model, tmp_path / "saved")
    assert _read(tmp_path / "saved/config.json") == _read(tmp_path / "own/config.json")
