"""`--verify full` while converting: what it passes, what it reports, and the faults of ours that it would stop."""

import pytest
import torch
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert import pipeline
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.peft import merge
from fsdp_convert.tensors.stored import Stored
from tests.checks.outputs import QUERY, checkpoint_of, convert, edit_json, edit_weights, passed

COMMON = {"checksums", "tensors", "values", "second reading", "forward", "logits", "tokenizer"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-full", {}),
        ("llama-mixed-precision", {}),
        ("llama-mixed-precision", {"rounding": "stochastic"}),
        ("neox-lora-train", {}),
        ("neox-lora-train", {"dtype": "bfloat16"}),
        ("neox-lora-train", {"merge": True}),
        ("neox-lora-train", {"merge": True, "dtype": "float16"}),
        ("lora-bf16-base", {"merge": True}),
    ],
    ids=str,
)
def test_a_right_output_passes_every_check(case, tmp_path, name, options):
    report = convert(case(name), tmp_path / "out", verify="full", strict=True, **options)
    assert passed(report).keys() - {"base"} == COMMON - ({"tokenizer"} if report.kind == "adapter" else set())


@pytest.mark.parametrize("dtype", ["keep", "bfloat16"])
def test_raw_tensors_are_compared_without_a_model(case, tmp_path, dtype):
    checkpoint, output = case("custom-module").checkpoint, tmp_path / "out"
    report = fsdp_convert.convert(checkpoint, output=output, raw=True, verify="full", dtype=dtype)
    assert passed(report).keys() == {"checksums", "tensors", "values", "second reading"}


def test_values_that_only_their_bytes_can_compare_pass(tmp_path):
    weights = {"scale": torch.randn(7, 4).to(torch.float8_e4m3fn), "steps": torch.arange(5), "none": torch.zeros(0, 2)}
    report = fsdp_convert.convert(checkpoint_of(weights, tmp_path), output=tmp_path / "out", raw=True, verify="full")
    assert "values" in passed(report)


@pytest.mark.parametrize(
    ("change", "dtype", "warnings"),
    [
        (1e-5, "auto", ["equals-base"]),
        (3e-3, "auto", []),
        (1e-5, "keep", []),
    ],
)
def test_only_an_output_that_equals_the_base_draws_a_warning(case, tmp_path, change, dtype, warnings):
    base = case("llama-mixed-precision").base
    weights = {name: tensor.float() * (1 + change) for name, tensor in load_file(base / "model.safetensors").items()}
    checkpoint = checkpoint_of(weights, tmp_path)
    report = fsdp_convert.convert(checkpoint, base=base, output=tmp_path / "out", verify="full", dtype=dtype)
    assert [note.code for note in report.notes if note.kind == "warning"] == warnings


def _after_writing(monkeypatch, spoil):
    verify_output = pipeline.verify_output

    def spoil_and_verify(plan, folder, *rest):
        spoil(folder.local)
        return verify_output(plan, folder.snapshot(), *rest)

    monkeypatch.setattr(pipeline, "verify_output", spoil_and_verify)


@pytest.mark.parametrize("raw", [False, True])
def test_a_tensor_that_was_written_wrongly_is_not_published(case, tmp_path, monkeypatch, raw):
    _after_writing(monkeypatch, lambda folder: edit_weights(folder, lambda tensors: tensors[QUERY].t_()))
    with pytest.raises(VerificationError, match=QUERY):
        convert(case("llama-full"), tmp_path / "out", verify="full", raw=raw)
    assert not list(tmp_path.iterdir())


def test_a_wrong_config_is_not_published(case, tmp_path, monkeypatch):
    _after_writing(monkeypatch, lambda folder: edit_json(folder / "config.json", hidden_act="relu"))
    with pytest.raises(VerificationError, match="hidden_act"):
        convert(case("llama-mixed-precision"), tmp_path / "out", verify="full")


def test_a_fault_in_our_reader_is_caught_by_torchs(case, tmp_path, monkeypatch):
    fill = Stored.fill

    def misread(self, box, out):
        fill(self, box, out)
        if self.name == f"model.{QUERY}":
            out.neg_()

    monkeypatch.setattr(Stored, "fill", misread)
    with pytest.raises(VerificationError, match=QUERY):
        convert(case("llama-full"), tmp_path / "out", verify="full")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_in_our_merge_is_caught_by_pefts_forward_pass(case, tmp_path, monkeypatch, dtype):
    low_rank = merge.LowRank
    monkeypatch.setattr(merge, "LowRank", lambda weight, left, right, scale: low_rank(weight, left, right, 2 * scale))
    with pytest.raises(VerificationError, match="logits"):
        convert(case("neox-lora-train"), tmp_path / "out", merge=True, verify="full", dtype=dtype)
