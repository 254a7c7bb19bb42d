"""`--names FILE`: its rows and steps, its errors, and the draft that a refusal prints."""

import re

import pytest
import torch
import yaml

import fsdp_convert
from fsdp_convert.errors import ModelError, UsageError
from fsdp_convert.skeleton.namings.choice import suggest_names
from fsdp_convert.tensors.lazy import Held
from tests.checkpoint.reading import texts
from tests.namings.tables import numbered, renamed, values
from tests.training import models
from tests.training.assertions import assert_same_tensors, tensors_on_disk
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
    ("row", "message"),
    [
        ("first: y", "given twice"),
        ("a:", "a name or a word is expected"),
        ("a: {to: x, steps: [transpos]}", "no step 'transpos'.*first: transpose"),
        ("a: {to: x, step: [transpose]}", "no key 'step'"),
        ("a: {to: x, steps: [transpose(1)]}", "takes no dimension"),
        ("a.*: x", "stray '\\*'"),
        ("a.{}: x.{}", "stray '{'"),
        ("a.{n}: x.{m}", "{m} is not in the stored name"),
        ("a: [x, y]", "needs a step"),
        ("a: x.(y|z)", "cannot have a choice"),
        ("a{b}{c}: x", "none adjacent"),
        ("a.{n} + b.{m}: {to: x, steps: [join]}", "same placeholders"),
        ("a: {to: x, steps: [" + "transpose, " * 40 + "]}", "32 items"),
        ("{n}.a: x", "in quotes"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(table, row, message):
    with pytest.raises(UsageError, match=f"(?s)names.yaml.*line 3.*{message}"):
        renamed({"a": A}, table("first: x", row))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a: x", "no key 'a'"),
        ("- a", "key: value"),
        ("names:\n  " + "- " * 5000, "nested too deeply"),
        ("#" * 2_000_000, "larger than 1.0 MB"),
        ("names:\n" + "".join(f"  a{index}.{{n}}: x\n" for index in range(600)), "500 names with placeholders"),
        ("names: &rows {a: {to: *rows}}", "a name or a word"),
        ("then: [rope]", "no built-in table 'rope'"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "names.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"names.yaml.*{message}"):
        renamed({"a": A}, tmp_path / "names.yaml")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.yaml cannot be read"):
        renamed({"a": A}, tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("row", "stored", "message"),
    [
        ("a: b", {"a": A, "b": B}, "b and a would both be called b"),
        ("a.{n}: x", {"a.0": A, "a.1": B}, r"a.0 \[4, 6\], a.1 .* gives 2 tensors for x .*line 2"),
        ("a + b: {to: x, steps: join}", {"a": A}, "joined with b, which the checkpoint lacks"),
        ("a: {to: [x, y, z], steps: split}", {"a": A}, "4 does not divide into 3"),
        ("a: {to: x, steps: [unstack(2)]}", {"a": A}, "too few dimensions"),
        ("a: {to: [q, k, v], steps: split_qkv}", {"a": A}, "2 heads and 1 key-value heads"),
        ("a: {to: x, steps: transpose}", {"a.lora_b.weight": A}, "LoRA is converted only"),
        ("a: {to: [x, y], steps: [split(1)]}", {"a.lora_b.weight": A}, "LoRA is converted only"),
        ("stack.{n}.a: layers.{n}.a", {"stack.0.a": A, "stack.0.b": B}, "inside the model's layers: stack.0.b"),
    ],
)
def test_tensors_that_a_row_does_not_fit_are_refused(table, row, stored, message):
    with pytest.raises(ModelError, match=message):
        renamed(stored, table(row))


def test_a_row_with_steps_that_matches_nothing_draws_a_warning(table):
    assert re.search("^note: .*typo", texts(renamed({"a": A}, table("a: x", "typo: y")).notes))
    assert re.search("^warning: .*typo", texts(renamed({"a": A}, table("a: x", "typo: {steps: transpose}")).notes))


def test_a_built_in_table_follows_the_user_s_or_draws_a_warning(tmp_path):
    file, name = tmp_path / "names.yaml", "model.layers.0.self_attn.k_proj.weight"
    file.write_text(f"names: {{a: {name}, b: x}}\nthen: [interleaved-rope]")
    assert_same_tensors(values(renamed({"a": A}, file)), {name: A[[0, 2, 1, 3]]})
    assert re.search("warning: .*interleaved-rope, which matches no tensor", texts(renamed({"b": A}, file).notes))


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


def draft_for(state, model) -> str | None:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return suggest_names({key: Held(tensor) for key, tensor in state.items()}, shapes, {})


def test_without_the_base_s_weights_every_row_is_called_a_guess():
    draft = draft_for(scrambled(models.llama()), models.llama()).partition("\n\n")[2]
    assert len(yaml.safe_load(draft)["names"]) == draft.count("# a guess") == 12


def test_no_draft_is_offered_for_another_model_or_for_the_model_s_own_names():
    assert draft_for(models.neox(hidden_size=24).state_dict(), models.llama()) is None
    assert draft_for(models.llama(intermediate_size=20).state_dict(), models.llama()) is None


def test_a_name_that_is_the_model_s_by_chance_still_gets_a_row():
    state = models.llama().state_dict()
    stored = {"model." + key.removeprefix("model.").replace("layers", "stack"): value for key, value in state.items()}
    rows = yaml.safe_load(draft_for(stored, models.llama()).partition("\n\n")[2])["names"]
    assert rows["embed_tokens.weight"] == "model.embed_tokens.weight"
