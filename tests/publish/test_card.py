"""The model card: its metadata, and examples that run."""

import ast
import json
import re
import zlib

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from fsdp_convert.publish.hub.card import model_card
from fsdp_convert.publish.record import RECORD, Record, file_entry
from tests.publish.hub_server import running_hub

BASE = {"name": "org/base", "id": "org/base", "revision": None, "license": "apache-2.0"}
IDS = torch.tensor([[1, 5, 9, 2]])


def tiny_model(kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=37, **sizes, **settings)).eval()


def write_record(folder, kind="model", base=BASE, model_class="LlamaForCausalLM", **fields):
    paths = (path for path in folder.iterdir() if path.name != RECORD)
    files = {path.name: file_entry(path.stat().st_size, zlib.crc32(path.read_bytes())) for path in paths}
    record = Record(kind, {"name": "checkpoint-5", "step": 5}, base, model_class, "float32", {}, files=files, **fields)
    (folder / RECORD).write_bytes(record.to_bytes())
    return record


def example(card):
    return re.search(r"^```python\n(.*?)^```$", card, re.DOTALL | re.MULTILINE)[1]


def run_example(card):
    variables = {}
    exec(example(card), variables)
    return variables


@pytest.fixture
def server(tmp_path):
    with running_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_metadata_names_the_base_and_its_licence(folder):
    base = BASE | {"license": "other", "license_name": "own-terms", "license_link": "LICENSE"}
    data = ModelCard(model_card(folder, write_record(folder, base=base), "alice/tuned")).data
    assert (data.base_model, data.library_name) == ("org/base", "transformers")
    assert (data.license, data.license_name, data.license_link) == ("other", "own-terms", "LICENSE")


@pytest.mark.parametrize("base", [None, {"name": "my-folder", "id": None, "license": None}])
def test_a_base_that_is_not_on_the_hub_is_not_linked(folder, base):
    data = ModelCard(model_card(folder, write_record(folder, "adapter", base), "alice/tuned")).data
    assert data.to_dict() == {"library_name": "peft", "tags": ["fsdp-convert"]}


@pytest.mark.parametrize("text", ['a"b\\', "x\n---\nprivate: yes", "a\n```\n# title", "<b>`[a](b)`", "no", "é😀"])
def test_text_stays_text_in_yaml_and_code(folder, text):
    record = write_record(folder, base={"name": text, "license_name": text}, model_class=text + "(")
    card = model_card(folder, record, "alice/tuned", text)
    assert ModelCard(card).data.license_name == text
    constants = {node.value for node in ast.walk(ast.parse(example(card))) if isinstance(node, ast.Constant)}
    assert constants == {"alice/tuned", text}


def test_the_model_example_loads_the_branch(folder, server):
    model = tiny_model()
    model.save_pretrained(folder)
    card = model_card(folder, write_record(folder), "alice/tuned", "step-5")
    server.add("alice/tuned", folder, revision="step-5")
    assert torch.equal(run_example(card)["model"](IDS).logits, model(IDS).logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_adapter_example_sizes_the_head_and_the_embeddings(folder, server, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    server.add("org/base", tmp_path / "base")
    base = transformers.LlamaForSequenceClassification.from_pretrained("org/base", num_labels=3)
    base.resize_token_embeddings(41)
    model = get_peft_model(base, LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(folder, save_embedding_layers=True)
    card = model_card(folder, write_record(folder, "adapter", model_class=type(base).__name__), "alice/tuned")
    server.add("alice/tuned", folder)
    assert torch.equal(run_example(card)["model"](IDS).logits, model(IDS).logits)


def test_the_raw_example_loads_every_file(folder, server):
    for name in "ab":
        save_file({name: torch.ones(2)}, folder / f"{name}.safetensors")
    card = model_card(folder, write_record(folder, "raw", None, None), "alice/tuned")
    server.add("alice/tuned", folder)
    assert run_example(card)["state_dict"].keys() == {"a", "b"}


def test_remote_code_is_loaded_through_its_auto_class(folder):
    (folder / "config.json").write_text(json.dumps({"auto_map": {"AutoModelForCausalLM": "modeling_own.OwnLM"}}))
    (folder / "tokenizer.json").write_text("{}")
    code = example(model_card(folder, write_record(folder, model_class="OwnLM"), "alice/tuned"))
    assert 'model = AutoModelForCausalLM.from_pretrained("alice/tuned", trust_remote_code=True)' in code
    assert "tokenizer = AutoTokenizer" in code
