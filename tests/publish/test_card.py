"""The model card: its metadata, and examples that run."""

import ast
import re
import zlib

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from peft import get_peft_model_state_dict

import fsdp_convert
from fsdp_convert.publish.hub.card import model_cards
from fsdp_convert.publish.record import RECORD, Record, file_entry, read_record
from fsdp_convert.storage.store import LocalStore, Place
from tests.publish.faults import snapshot
from tests.publish.hub_server import running_hub
from tests.training.assertions import assert_same_tensors, tensors_on_disk

BASE = {"name": "org/base", "id": "org/base", "revision": None, "license": "apache-2.0"}
USAGE = ["model = transformers.AutoModelForCausalLM.from_pretrained({output})"]
IDS = torch.tensor([[1, 5, 9, 2]])


def tiny_model(kind=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return kind(transformers.LlamaConfig(vocab_size=37, **sizes, **settings)).eval()


def write_record(folder, kind="model", base=BASE, model_class="LlamaForCausalLM", **fields):
    held = {name: data for name, data in snapshot(folder).items() if name != RECORD}
    files = {name: file_entry(len(data), zlib.crc32(data)) for name, data in held.items()}
    record = Record(kind, {"name": "checkpoint-5", "step": 5}, base, model_class, "float32", {}, files=files, **fields)
    (folder / RECORD).write_bytes(record.to_bytes())
    return record


def record_of(folder):
    return read_record(Place(LocalStore(), str(folder)))


def model_card(record, branch=None):
    return next(model_cards(record, "alice/tuned", branch))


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
    data = ModelCard(model_card(write_record(folder, base=base, library="transformers"))).data
    assert (data.base_model, data.library_name) == ("org/base", "transformers")
    assert (data.license, data.license_name, data.license_link) == ("other", "own-terms", "LICENSE")


@pytest.mark.parametrize("base", [None, {"name": "my-folder", "id": None, "license": None}])
def test_a_base_that_is_not_on_the_hub_is_not_linked(folder, base):
    data = ModelCard(model_card(write_record(folder, "adapter", base, library="peft"))).data
    assert data.to_dict() == {"library_name": "peft", "tags": ["fsdp-convert"]}


@pytest.mark.parametrize("text", ['a"b\\', "x\n---\nprivate: yes", "a\n```\n# title", "<b>`[a](b)`", "no", "é😀"])
def test_text_stays_text_in_yaml_and_code(folder, text):
    record = write_record(folder, base={"name": text, "license_name": text}, usage=USAGE)
    card = model_card(record, text)
    assert ModelCard(card).data.license_name == text
    constants = {node.value for node in ast.walk(ast.parse(example(card))) if isinstance(node, ast.Constant)}
    assert constants == {"alice/tuned", text}


def test_the_model_example_loads_the_branch(folder, server):
    model = tiny_model()
    model.save_pretrained(folder)
    card = model_card(write_record(folder, usage=USAGE), "step-5")
    server.add("alice/tuned", folder, revision="step-5")
    assert torch.equal(run_example(card)["model"](IDS).logits, model(IDS).logits)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "options"), [("neox-lora-train", {"lora_alpha": 24}), ("llama-full", {"raw": True})])
def test_the_example_of_a_pushed_output_runs(case, server, folder, name, options):
    server.add("org/base", case(name).base)
    fsdp_convert.convert(case(name).checkpoint, base="org/base", output=folder, push_to_hub="alice/tuned", **options)
    variables = run_example(server.repos["alice/tuned"].files()["README.md"].decode())
    loaded = get_peft_model_state_dict(variables["model"]) if "model" in variables else variables["state_dict"]
    assert_same_tensors(loaded, tensors_on_disk(folder))


def test_a_record_without_usage_gets_a_card_without_an_example(folder):
    assert "```" not in model_card(write_record(folder))
