"""A real FSDP fine-tune of SmolLM2, converted, in transformers 4, llama.cpp and lm-eval."""

import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers as tf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import fsdp_convert
from tests.training import loop
from tests.training.assertions import tensors_on_disk
from tests.training.ranks import run_on_ranks

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD_PACKAGES = ("transformers==4.57.*", "lm-eval", "gguf", "sentencepiece")  # The last two are for llama.cpp.
LLAMA_CPP = "llama.cpp=8646=cpu*"  # Build 9222 comes without the converter.
CHAT = [{"role": "user", "content": "What does a shard hold?"}, {"role": "assistant", "content": "Rows of a tensor."}]

RUN_IN_VERSION_4 = """
import json, sys, torch, transformers
from safetensors.torch import save_file

folder, chat, result = sys.argv[1:]
assert transformers.__version__.startswith("4."), transformers.__version__
ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(json.loads(chat), return_tensors="pt")
model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
assert not any(report.values()), report
with torch.no_grad():
    save_file({"ids": ids, "logits": model(ids).logits}, result)
"""


def _run(*words: object, **options) -> str:
    return subprocess.check_output([str(word) for word in words], text=True, **options)


def _fine_tune(base: str) -> None:
    ids = tf.AutoTokenizer.from_pretrained(base).apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    with torch.no_grad():
        before = model(ids).logits
    loop.fsdp(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    dcp.save({"model": get_model_state_dict(model)}, checkpoint_id="checkpoint-1/pytorch_model_fsdp_0")
    with torch.no_grad():
        logits = model(ids).logits
    if torch.distributed.get_rank() == 0:
        save_file({"ids": ids, "logits": logits, "untrained logits": before}, "live.safetensors")


@pytest.fixture(scope="module")
def base() -> Path:
    return Path(snapshot_download(BASE, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def run(base, tmp_path_factory) -> Path:
    """Holds the checkpoint, the live logits, and the outputs `auto` and `keep`."""
    folder = tmp_path_factory.mktemp("smollm2")
    run_on_ranks(2, partial(_fine_tune, str(base)), cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=900)
    for dtype in ("auto", "keep"):
        fsdp_convert.convert(folder / "checkpoint-1", base=BASE, output=folder / dtype, dtype=dtype, strict=True)
    return folder


@pytest.fixture(scope="module")
def old_python(tmp_path_factory) -> Path:
    """An environment with transformers 4, which borrows torch and all else that suits it from this one."""
    folder = tmp_path_factory.mktemp("transformers-4")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    _run(folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *OLD_PACKAGES)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory) -> Path:
    """The folder with llama.cpp's programs: those on the PATH, or else conda-forge's."""
    if found := shutil.which("convert_hf_to_gguf.py"):
        return Path(found).parent
    if not shutil.which("micromamba"):
        pytest.skip("needs llama.cpp's convert_hf_to_gguf.py on the PATH, or micromamba to install it")
    folder = tmp_path_factory.mktemp("llama-cpp") / "environment"
    _run("micromamba", "create", "--yes", "--quiet", "--prefix", folder, "-c", "conda-forge", LLAMA_CPP)
    return folder / "bin"


def _watch(run: Path, folder: Path, *command: object) -> None:
    """Convert the one step as the manual's examples do, and run a command on it."""
    (folder / "run").mkdir()
    (folder / "run/checkpoint-1").symlink_to(run / "checkpoint-1")
    words = ["watch", "run", "--base", BASE, "--idle-timeout", 0, "--exec", shlex.join(map(str, command))]
    _run(sys.executable, "-m", "fsdp_convert", *words, cwd=folder)


def test_names_dtypes_and_config_fields_are_the_base_repo_s(base, run):
    ours, theirs = ({name: (t.shape, t.dtype) for name, t in tensors_on_disk(f).items()} for f in (run / "auto", base))
    assert ours == theirs
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert json.loads((run / "auto" / name).read_text()) == json.loads((base / name).read_text())


def test_transformers_4_gives_the_live_tokens_and_logits(run, old_python, tmp_path):
    _run(old_python, "-c", RUN_IN_VERSION_4, run / "keep", json.dumps(CHAT), tmp_path / "old.safetensors")
    old, live = load_file(tmp_path / "old.safetensors"), load_file(run / "live.safetensors")
    assert old["ids"].equal(live["ids"])
    torch.testing.assert_close(old["logits"], live["logits"], rtol=1e-3, atol=1e-3)
    assert (old["logits"] - live["untrained logits"]).abs().max() > 1


def test_llama_cpp_converts_it_and_continues_as_transformers_does(run, old_python, llama_cpp, tmp_path):
    gguf, prompt = tmp_path / "step-1.gguf", "The capital of France is"
    converter = [old_python, llama_cpp / "convert_hf_to_gguf.py"]
    _watch(run, tmp_path, *converter, "{output}", "--outfile", tmp_path / "step-{step}.gguf", "--outtype", "f32")
    greedy = ["--temp", 0, "-n", 8, "-no-cnv", "--no-display-prompt", "--special", "--threads", 1]
    answer = _run(llama_cpp / "llama-completion", "-m", gguf, "-p", prompt, *greedy, stdin=subprocess.DEVNULL)
    tokenizer = tf.AutoTokenizer.from_pretrained(run / "auto")
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    model = tf.AutoModelForCausalLM.from_pretrained(run / "auto", dtype=torch.float32)
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert answer.split() == tokenizer.decode(expected).split()


def test_lm_eval_scores_each_output(run, old_python, tmp_path):
    questions = [
        {"text": "The capital of France is", "choices": ["Paris", "blue"], "label": 0},
        {"text": "Two plus two equals", "choices": ["Tuesday", "four"], "label": 1},
    ]
    (tmp_path / "questions.json").write_text(json.dumps(questions))
    task = {"task": "tiny", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "questions.json"}, "test_split": "train"}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "tiny.yaml").write_text(json.dumps(task))
    flags = ["--model", "hf", "--model_args", "pretrained={output}", "--tasks", "tiny.yaml", "--device", "cpu"]
    _watch(run, tmp_path, old_python, "-m", "lm_eval", *flags, "--output_path", "evals/{step}")
    (results,) = (tmp_path / "evals/1").rglob("results*.json")
    assert json.loads(results.read_text())["results"]["tiny"]["acc,none"] == 1
