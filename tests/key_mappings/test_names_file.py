"""`--names FILE`: its rows and steps, its errors, and the draft that a refusal prints."""

import re

import pytest
import torch
import yaml

import fsdp_convert
from fsdp_convert.errors import ModelError, UsageError
from fsdp_convert.skeleton.key_mappings.draft import suggest_names
from fsdp_convert.tensors.lazy import InMemory
from tests.key_mappings.tables import numbered, renamed, values
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.synthetic import write_dcp

A, B = numbered(4, 6), -numbered(4, 6)


@pytest.fixture
def table(tmp_path):
    def write(*rows: str, encoding="utf-8"):
        file = tmp_path / "names.yaml"
        file.write_text("names:\n" + "".join(f"  {row}\n" for row in rows), encoding)
        return file

    return write


@pytest.mark.parametrize(
    ("row", "stored", "expected"),
    [
        ("a: {to: x, steps: transpose}", {"a": A}, {"x": A.T}),
        ("a: {steps: [transpose]}", {"a": A}, {"a": A.T}),
        ("a: {to: [x, y], steps: [split]}", {"a": A}, {"x": A[:2], "y": A[2:]}),
        ("a: {to: [x, y], steps: [split(1)]}", {"a": A}, {"x": A[:, :3], "y": A[:, 3:]}),
        ("b + a: {to: x, steps: [join]}", {"a": A, "b": B}, {"x": torch.cat([B, A])}),
        ("a + b: {to: x, steps: [interleave]}", {"a": A, "b": B}, {"x": torch.stack([A, B], 1).reshape(8, 6)}),
        ("a.{e}: {to: x, steps: [stack]}", {"a.10": A, "a.9": B}, {"x": torch.stack([B, A])}),
        ("a: {to: 'x.{e}', steps: [unstack]}", {"a": torch.stack([A, B])}, {"x.0": A, "x.1": B}),
        ("a: {to: x, steps: [deinterleave_rope]}", {"a": A}, {"x": A[[0, 2, 1, 3]]}),
        ("a: x", {"a.weight": A, "a.bias": B}, {"x.weight": A, "x.bias": B}),
        ("a.{n}.{rest...}: x.{n}.{rest}", {"a.0.b.c": A}, {"x.0.b.c": A}),
        ("a.(b|c).{p}_w: x.{p}", {"a.b.up_w": A, "a.c.down_w": B}, {"x.up": A, "x.down": B}),
        (
            "a.weight: x.weight",
            {"a.lora_a.weight": A, "a.lora_B.default.weight": B},
            {"x.lora_A.weight": A, "x.lora_B.default.weight": B},
        ),
        ("a: x", {"model.a": A, "ema.a": B}, {"model.x": A, "ema.x": B}),
        ("a: x", {"a": A, "layers.0.a": B}, {"x": A, "layers.0.a": B}),
        ("a: null", {"a": A, "b": B}, {"b": B}),
    ],
)
def test_a_row_gives_these_tensors(table, row, stored, expected):
    assert_same_tensors(values(renamed(stored, table(row))), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_read(table, encoding):
    assert list(renamed({"a": A}, table("a: x  # größer\r", encoding=encoding)).tensors) == ["x"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("first: y", "first"),
        ("wq:", "wq"),
        ("wq: {to: , steps: transpose}", "wq"),
        ("wq: {to: x, steps: [transpos]}", "wq.*'transpos'"),
        ("wq: {to: x, step: [transpose]}", "wq.*'step'"),
        ("wq: {to: x, steps: [transpose(1)]}", "wq.*transpose"),
        ("wq.*: x", r"wq\.\*"),
        ("wq.{}: x.{}", "wq"),
        ("wq.{n}: x.{m}", "wq.*{m}"),
        ("wq: [x, y]", "wq"),
        ("wq: x.(y|z)", "wq"),
        ("wq{b}{c}: x", "wq"),
        ("wq.{n} + b.{m}: {to: x, steps: [join]}", "wq"),
        ("wq: {to: x, steps: [" + "transpose, " * 40 + "]}", "wq.*32"),
        ("{n}.wq: x", "line 3"),
    ],
)
def test_a_bad_row_is_refused_by_name(table, row, named):
    with pytest.raises(UsageError, match=f"(?s)names.yaml.*{named}"):
        renamed({"a": A}, table("first: x", row))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "names:"),
        ("a: x", "'a'"),
        ("- a", ""),
        ("names: x", ""),
        ("names:\n  " + "- " * 5000, ""),
        ("#" * 2_000_000, "1.0 MB"),
        ("names:\n" + "".join(f"  a{index}.{{n}}: x\n" for index in range(600)), "500"),
        ("names: &rows {a: {to: *rows}}", ""),
        ("names: {[a]: x}", ""),
        ("then: [rope]", "'rope'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused(tmp_path, text, named):
    (tmp_path / "names.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"names.yaml.*{named}"):
        renamed({"a": A}, tmp_path / "names.yaml")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.yaml"):
        renamed({"a": A}, tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("row", "stored"),
    [
        ("wq: b", {"wq": A, "b": B}),
        ("wq.{n}: x", {"wq.0": A, "wq.1": B}),
        ("wq + b: {to: x, steps: join}", {"wq": A}),
        ("wq: {to: [x, y, z], steps: split}", {"wq": A}),
        ("wq: {to: x, steps: [unstack(2)]}", {"wq": A}),
        ("wq: {to: [q, k, v], steps: split_qkv}", {"wq": A}),
        ("wq: {to: x, steps: transpose}", {"wq.lora_b.weight": A}),
        ("wq: {to: [x, y], steps: [split(1)]}", {"wq.lora_b.weight": A}),
        ("stack.{n}.a: layers.{n}.a", {"stack.0.wq": A, "stack.0.a": B}),
    ],
)
def test_a_tensor_that_a_row_does_not_fit_is_refused_by_name(table, row, stored):
    with pytest.raises(ModelError, match=re.escape(next(iter(stored)))):
        renamed(stored, table(row))


def test_a_row_with_steps_that_matches_nothing_draws_a_warning(table):
    assert codes(renamed({"a": A}, table("a: x", "typo: y")), "note") == {"unused-rows"}
    assert codes(renamed({"a": A}, table("a: x", "typo: {steps: transpose}")), "warning") == {"unused-rows"}


def test_a_built_in_table_follows_the_user_s_or_draws_a_warning(tmp_path):
    file, name = tmp_path / "names.yaml", "model.layers.0.self_attn.k_proj.weight"
    file.write_text(f"names: {{a: {name}, b: x}}\nthen: [interleaved-rope]")
    assert_same_tensors(values(renamed({"a": A}, file)), {name: A[[0, 2, 1, 3]]})
    assert "unused-table" in codes(renamed({"b": A}, file), "warning")


def scrambled(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Names that say nothing, and one kind of weight transposed."""
    state, kinds = {}, {}
    for name, tensor in model.state_dict().items():
        layer = re.search(r"\d+", name)
        kind = kinds.setdefault(re.sub(r"\d+", "", name), f"p{len(kinds)}")
        state[f"net.{layer[0]}.{kind}" if layer else kind] = tensor.T.contiguous() if "o_proj" in name else tensor
    return state


def test_the_draft_in_the_refusal_converts_the_checkpoint(tmp_path):
    model = models.llama()
    model.save_pretrained(tmp_path / "base")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.02 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(1)))
    write_dcp({"model": scrambled(model)}, tmp_path / "step-1")
    options = {"base": tmp_path / "base", "output": tmp_path / "out", "verify": "tensors"}
    with pytest.raises(ModelError, match=r"--names FILE.*--raw") as refusal:
        fsdp_convert.convert(tmp_path / "step-1", **options)
    assert "--base" not in str(refusal.value)
    (tmp_path / "names.yaml").write_text(str(refusal.value).partition("\n\n")[2])
    fsdp_convert.convert(tmp_path / "step-1", names=tmp_path / "names.yaml", **options)
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), model.state_dict())


def draft_for(state, model, has_weights=False) -> str | None:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    base = {name: InMemory(tensor) for name, tensor in model.state_dict().items()} if has_weights else {}
    return suggest_names({key: InMemory(tensor) for key, tensor in state.items()}, shapes, base)


def test_without_the_base_s_weights_every_row_is_blank_and_the_file_is_refused(tmp_path):
    draft = draft_for(scrambled(models.llama()), models.llama()).partition("\n\n")[2]
    assert list(yaml.safe_load(draft)["names"].values()) == [None] * 12
    (tmp_path / "names.yaml").write_text(draft)
    with pytest.raises(UsageError, match=r"names\.yaml.*net\.\{n\}\.p1\b"):
        renamed({"a": A}, tmp_path / "names.yaml")


def test_tensors_that_are_alike_in_the_base_are_left_blank():
    model = models.llama()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.fill_(1.0)
    rows = yaml.safe_load(draft_for(scrambled(model), model, has_weights=True).partition("\n\n")[2])["names"]
    assert sum(name is None for name in rows.values()) >= 2
    assert "model.layers.{n}.mlp.up_proj.weight" in rows.values()


def test_no_draft_is_offered_for_another_model_or_for_the_model_s_own_names():
    assert draft_for(models.neox(hidden_size=24).state_dict(), models.llama()) is None
    assert draft_for(models.llama(intermediate_size=20).state_dict(), models.llama()) is None


def test_a_name_that_is_the_model_s_by_chance_still_gets_a_row():
    state = models.llama().state_dict()
    stored = {"model." + key.removeprefix("model.").replace("layers", "stack"): value for key, value in state.items()}
    rows = yaml.safe_load(draft_for(stored, models.llama()).partition("\n\n")[2])["names"]
    assert "embed_tokens.weight" in rows
