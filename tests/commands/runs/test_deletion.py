"""`verify DIR --against RUN` calls a step safe to delete only when nothing would be lost with it."""

import argparse
import json
import shutil
import tarfile
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from tests.checks.outputs import edit_json
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.synthetic import write_dcp, write_trainer_checkpoint

WEIGHTS = {"head.weight": torch.ones(8, 8)}


class Converted:
    """A copy of a real Trainer run with steps 4, 8 and 12, and of its outputs."""

    def __init__(self, saved, outputs, folder):
        self.saved, self.folder = saved, folder
        self.run = shutil.copytree(saved.checkpoint, folder / "run")
        self.out = shutil.copytree(outputs, folder / "out")
        self.first, self.middle, self.last = (self.run / f"checkpoint-{step}" for step in (4, 8, 12))

    def verify(self, **options):
        return fsdp_convert.verify(self.out, against=self.run, **{"base": self.saved.base} | options)

    def reason_to_keep(self, step, **options):
        report = self.verify(step=step, **options)
        assert not report.failure and len(report.keep + report.safe_to_delete) == 1
        return report.keep[0].reason if report.keep else None


@pytest.fixture(scope="module")
def outputs(case, tmp_path_factory):
    saved, folder = case("run-folder"), tmp_path_factory.mktemp("outputs")
    fsdp_convert.convert_steps(saved.checkpoint, step="all", base=saved.base, dtype="bf16", output=folder)
    return folder


@pytest.fixture
def converted(case, outputs, tmp_path):
    return Converted(case("run-folder"), outputs, tmp_path)


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        file.write_text(content)
    elif file.suffix == ".safetensors":
        save_file(content, file)
    elif file.suffix:
        torch.save(content, file)
    else:
        write_dcp({"model": content}, file)


def test_only_the_step_that_training_resumes_from_is_kept(converted):
    report = converted.verify()
    assert ([step.step for step in report.safe_to_delete], [step.step for step in report.keep]) == ([4, 8], [12])
    losses = " ".join(report.safe_to_delete[0].loses)
    assert "optimizer" in losses and "float32" in losses
    files = [*converted.first.rglob("*"), *converted.middle.rglob("*")]
    assert report.freed == sum(file.stat().st_size for file in files if file.is_file())


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("ema_step_4", WEIGHTS),
        ("train", WEIGHTS),
        ("value_head.safetensors", WEIGHTS),
        ("custom_checkpoint_0.pkl", {"shadow_params": [torch.ones(64)]}),
        ("custom_checkpoint_0.pkl", torch.nn.Linear(8, 8)),
        ("optimizer_ema.pt", {"optimizer": {"state": {}, "param_groups": []}, "ema": WEIGHTS}),
        ("a/b/c/d/e/f/model.gguf", "GGUF"),
        ("optimizer_0/notes.txt", "the best so far"),
        (".keep", ""),
        ("README.md", "---\nlibrary_name: peft\n---\nTrained on the second mix."),
        ("chat_template.jinja", "{{ messages[0].content }}"),
        ("generation_config.json", '{"temperature": 0.3, "do_sample": true}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_the_output_lacks_keeps_its_step_and_is_named(converted, path, content):
    write(converted.first / path, content)
    assert path in converted.reason_to_keep(4)


def test_one_output_names_the_same_losses(converted):
    write(converted.first / "notes.txt", "the best so far")
    (converted.run / "best").symlink_to("checkpoint-4")
    report = fsdp_convert.verify(converted.out / "hf-checkpoint-4", against=converted.first, base=converted.saved.base)
    assert all(name in " ".join(report.only_in_checkpoint) for name in ("notes.txt", "run/best"))


def test_a_copy_of_the_weights_is_accounted_for_by_its_values(converted):
    weights = {name: tensor.bfloat16() for name, tensor in converted.saved.variant("step-4").state().items()}
    write(converted.first / "export/model.safetensors", weights)
    for step in (converted.first, converted.last):
        write(step / "custom_checkpoint_0.pkl", {"seen": 40, "loss": torch.tensor(2.5)})
    write(converted.first / "logs/events.out.tfevents.1", "")
    assert converted.reason_to_keep(4) is None
    weights["lm_head.weight"][-1, -1] += 1
    write(converted.first / "export/model.safetensors", weights)
    assert "export/model.safetensors" in converted.reason_to_keep(4)


def test_a_tokenizer_and_a_config_are_accounted_for_by_their_contents(converted):
    tokenizer = models.tokenizer()
    tokenizer.save_pretrained(converted.first)
    shutil.copy(converted.saved.base / "config.json", converted.first)
    output = converted.out / "hf-checkpoint-4"
    fsdp_convert.convert(converted.first, base=converted.saved.base, output=output, overwrite=True, verify="tensors")
    assert converted.reason_to_keep(4) is None
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(converted.first)
    edit_json(converted.first / "config.json", attention_dropout=0.25)
    reason = converted.reason_to_keep(4)
    assert "tokenizer.json" in reason and " config.json" in reason


def test_the_card_that_peft_writes_does_not_keep_a_step(case, tmp_path):
    saved = case("neox-lora-train")
    step = shutil.copytree(saved.checkpoint, tmp_path / "run/checkpoint-2")
    shutil.copytree(saved.truth / "adapter", step, dirs_exist_ok=True)
    fsdp_convert.convert(step, base=saved.base, output=tmp_path / "out", verify="tensors")
    losses = " ".join(fsdp_convert.verify(tmp_path / "out", against=step, base=saved.base).only_in_checkpoint)
    assert (step / "README.md").exists()
    assert "README.md" not in losses and "adapter_" not in losses


def flip_a_bit(file):
    """Flip one in the values of a shard's largest tensor, or in the pickle of a small file."""
    data = bytearray(file.read_bytes())
    starts = [at for at in range(len(data)) if data.startswith(b"PK\x03\x04", at)]
    start, end = max(pairwise(starts), key=lambda record: record[1] - record[0])
    data[(start + end) // 2] ^= 1
    file.write_bytes(data)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("path", "spoil"),
    [
        ("optimizer_0/__1_0.distcp", flip_a_bit),
        ("optimizer_0/__1_0.distcp", truncate),
        ("pytorch_model_fsdp_0/__0_0.distcp", flip_a_bit),
        ("scheduler.pt", truncate),
        ("scheduler.pt", lambda file: file.unlink()),
        ("rng_state_1.pth", lambda file: file.unlink()),
        ("trainer_state.json", truncate),
        ("checkpoint-is-incomplete.txt", lambda file: file.touch()),
        ("optimizer_0", shutil.rmtree),
    ],
)
def test_a_step_is_kept_unless_a_later_one_is_shown_to_resume(converted, path, spoil):
    spoil(converted.last / path)
    report = converted.verify(step="4,8")
    assert ([step.step for step in report.safe_to_delete], [step.step for step in report.keep]) == ([4], [8])


def test_the_best_step_is_kept(converted):
    edit_json(converted.last / "trainer_state.json", best_global_step=4)
    assert converted.reason_to_keep(4)


@pytest.mark.parametrize("link", ["run/best", "best", "run/checkpoint-12/scaler.json", "out/hf-checkpoint-8/notes"])
def test_a_link_into_a_step_keeps_it(converted, link):
    (converted.folder / link).symlink_to(converted.first / "trainer_state.json")
    assert link in converted.reason_to_keep(4)


def test_an_output_that_lies_in_its_step_keeps_it(converted):
    output = converted.out / "hf-checkpoint-4"
    output.symlink_to(output.rename(converted.first / "export"))
    assert converted.reason_to_keep(4)


@pytest.mark.parametrize("named", ["{step}", "/elsewhere/run/checkpoint-4/export"])
def test_an_adapter_that_was_trained_on_a_step_keeps_it(converted, named):
    config = {"base_model_name_or_path": named.format(step=converted.first)}
    write(converted.run / "lora/adapter_config.json", json.dumps(config))
    assert "lora/adapter_config.json" in converted.reason_to_keep(4)


def test_an_adapter_beside_the_run_keeps_the_step_that_it_was_trained_on(converted):
    write(converted.folder / "dpo/adapter_config.json", json.dumps({"base_model_name_or_path": str(converted.first)}))
    assert "dpo" in converted.reason_to_keep(4)


@pytest.mark.parametrize("is_dcp", [False, True])
def test_a_module_that_is_pickled_among_the_weights_keeps_its_step(tmp_path, is_dcp):
    for step, other in enumerate([torch.nn.Linear(8, 8), argparse.Namespace(lr=0.1)], 1):
        state, folder = {"model": WEIGHTS, "other": other}, tmp_path / f"run/checkpoint-{step}"
        write_dcp(state, folder) if is_dcp else write(folder / "model.pt", state)
    fsdp_convert.convert_steps(tmp_path / "run", step="all", raw=True, output=tmp_path / "out")
    report = fsdp_convert.verify(tmp_path / "out", against=tmp_path / "run")
    assert ([step.step for step in report.keep], [step.step for step in report.safe_to_delete]) == ([1], [2])


def test_a_quantised_output_keeps_its_step(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(hidden_size=128, intermediate_size=128, num_hidden_layers=1))
    write_trainer_checkpoint(bench.train().state_dict(), bench.checkpoint)
    for quantize, kept in (("fp8", [2]), (None, [])):
        options = {"base": bench.base, "quantize": quantize, "overwrite": True, "verify": "tensors"}
        fsdp_convert.convert(bench.checkpoint, output=tmp_path / "out/hf-checkpoint-2", **options)
        report = fsdp_convert.verify(tmp_path / "out", against=tmp_path / "run")
        assert not report.failure and [step.step for step in report.keep] == kept


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["llama_tensor_parallel", "qwen3_moe", "llama_fsdp"])
def test_megatrons_last_step_is_kept_for_its_optimizer(tmp_path, name):
    with tarfile.open(Path(__file__).parents[2] / "fixtures/trainers/megatron-0.21.0.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    run, base = tmp_path / name / "run", tmp_path / name / "base"
    shutil.copytree(run / "iter_0000100", run / "iter_0000050")
    fsdp_convert.convert_steps(run, step="all", base=base, output=tmp_path / "out", verify="tensors")
    report = fsdp_convert.verify(tmp_path / "out", against=run, base=base)
    assert ([step.step for step in report.safe_to_delete], [step.step for step in report.keep]) == ([50], [100])


def test_the_last_whole_save_is_kept_for_later_partial_ones(run, tmp_path):
    run.save(10), run.save(20)
    fsdp_convert.convert_steps(run.path, step="all", raw=True, output=tmp_path / "out")
    write_trainer_checkpoint({"lm_head.weight": run.states[20]["lm_head.weight"]}, run.path / "checkpoint-30")
    report = fsdp_convert.verify(tmp_path / "out", against=run.path)
    assert [step.step for step in report.safe_to_delete] == [10]


def test_an_output_that_fails_or_is_absent_keeps_its_step_and_the_rest_go_on(run, cli, tmp_path):
    folders, out = {step: run.save(step) for step in (10, 20, 30, 40)}, tmp_path / "out"
    fsdp_convert.convert_steps(run.path, step="all", raw=True, output=out)
    save_file(run.states[10], out / "hf-checkpoint-20/model.safetensors")
    shutil.rmtree(out / "hf-checkpoint-30")
    shutil.rmtree(folders[40])
    (report,) = cli.inline("verify", "out", "--against", "run", "--json").refused("hf-checkpoint-20").json_lines()
    assert [step["step"] for step in report["safe_to_delete"]] == [10]
    assert [step["step"] for step in report["keep"]] == [20, 30]
    assert [check["name"] for check in report["outputs"][-1]["checks"]] == ["files"]
    assert "run/checkpoint-10" in cli.inline("verify", "out", "--against", "run", "--step", "10").succeeded().stdout
    assert all(folders[step].exists() for step in (10, 20, 30))
