"""A stored tensor is left out only as far as its values, and the optimizer's state, allow that."""

import pytest
import torch
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert import ModelError
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.synthetic import write_dcp

LAYER = "model.layers.0"
LINEAR = f"{LAYER}.mlp.up_proj"
ROPE = f"{LAYER}.self_attn.rotary_emb"
MASK = torch.ones(300, 300).tril()


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path).publish(models.llama())


def convert(bench, state, trained=None, **options):
    """`trained` are the names in the optimizer's state. Without them, no optimizer is saved."""
    if trained is not None:
        moments = {name: {"exp_avg": torch.zeros_like(state[name])} for name in trained}
        optimizer = {"state": moments, "param_groups": [{"params": list(trained)}]}
        write_dcp({"optimizer": optimizer}, bench.checkpoint / "optimizer_0")
    return bench.convert(state, **{"verify": "tensors"} | options)


def old_buffers(frequencies):
    angles = torch.arange(300.0)[:, None] * frequencies
    return {
        f"{ROPE}.inv_freq": frequencies,
        "model.rotary_emb.inv_freq": frequencies,
        f"{ROPE}.cos_cached": angles.repeat(1, 2).cos()[None, None],
        f"{ROPE}.sin_cached": angles.repeat(1, 2).sin(),
        "freqs_cis": torch.polar(torch.ones_like(angles), angles),
        f"{LAYER}.attention.bias": MASK.bool()[None, None],
        "model.causal_mask": 1 - MASK,
        f"{LAYER}.attention.masked_bias": torch.tensor(-1e9),
        "model.position_ids": torch.arange(9)[None],
        "model.token_type_ids": torch.zeros(1, 9, dtype=torch.int64),
    }


@pytest.mark.parametrize("dtypes", [(), (torch.float16,), (torch.bfloat16,), (torch.bfloat16, torch.float32)])
def test_buffers_that_the_model_computes_are_left_out_in_any_precision(bench, dtypes):
    live = bench.train()
    buffers = old_buffers(live.model.rotary_emb.inv_freq)
    for dtype in dtypes:
        buffers = {name: value.to(dtype) if value.is_floating_point() else value for name, value in buffers.items()}
    report = convert(bench, live.state_dict() | buffers, strict=True)
    assert report.unused.keys() == {f"model.{name}" for name in buffers}
    assert fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base).only_in_checkpoint == []


@pytest.mark.parametrize("name", old_buffers(torch.ones(1)))
def test_a_buffer_with_one_changed_value_is_refused(bench, name):
    live = bench.train()
    changed = old_buffers(live.model.rotary_emb.inv_freq)[name].clone()
    changed.view(-1)[-1] = 0 if changed.view(-1)[-1] else 1
    with pytest.raises(ModelError, match=name):
        convert(bench, live.state_dict() | {name: changed})


def test_a_row_of_names_leaves_out_a_changed_buffer(bench, tmp_path):
    live, file = bench.train(), tmp_path / "names.yaml"
    file.write_text("names:\n  model.rotary_emb.inv_freq: null\n")
    state = live.state_dict() | {"model.rotary_emb.inv_freq": 2 * live.model.rotary_emb.inv_freq}
    assert "model.model.rotary_emb.inv_freq" in convert(bench, state, names=file).unused


@pytest.mark.parametrize(
    "name", [f"{LAYER}.mlp.output_scale", f"{LINEAR}.weight_fake_quant.scale", f"{LAYER}.mlp.expert_bias"]
)
def test_what_the_optimizer_trained_is_never_left_out(bench, name):
    state = bench.train().state_dict() | {name: torch.zeros(1)}
    with pytest.raises(ModelError, match=name):
        convert(bench, state, trained=state)


def test_a_trained_scale_is_found_in_an_optimizer_without_names(bench):
    live = bench.train()
    live.get_submodule(LINEAR).output_scale = torch.nn.Parameter(torch.ones(1))
    bench.checkpoint.mkdir(parents=True)
    saved = {"model": live.state_dict(), "optimizer": torch.optim.SGD(live.parameters()).state_dict()}
    torch.save(saved, bench.checkpoint / "model.pt")
    with pytest.raises(ModelError, match="output_scale"):
        fsdp_convert.convert(bench.checkpoint, base=bench.base, output=bench.output)


@pytest.mark.parametrize(("name", "size"), [(f"{LAYER}.mlp.output_scale", 1), (f"{LINEAR}.output_scale", 6)])
def test_without_an_optimizer_a_scale_that_is_sharded_or_beside_no_weight_is_refused(bench, name, size):
    with pytest.raises(ModelError, match=name):
        convert(bench, bench.train().state_dict() | {name: torch.ones(size)})


def test_without_an_optimizer_any_other_scale_draws_a_warning(bench):
    report = convert(bench, bench.train().state_dict() | {f"{LINEAR}.act_scale": torch.ones(1)})
    assert "scale-skipped" in codes(report, "warning")


def test_an_untrained_quantisers_state_is_left_out_and_named(bench):
    ends = ["weight_fake_quant.activation_post_process.min_val", "input_quantizer._amax", "quantizer.scale"]
    ends += ["fp8_amax_history_x", "act_scale", "weight_scale", "weight_zero_point"]
    weights, buffers = bench.train().state_dict(), {f"{LINEAR}.{end}": torch.ones(1) for end in ends}
    report = convert(bench, weights | buffers, trained=weights, strict=True)
    assert "quantiser-state-skipped" in codes(report)
    assert {f"model.{name}" for name in buffers} <= report.unused.keys()
    assert_same_tensors(tensors_on_disk(bench.output), weights)


@pytest.mark.parametrize(
    ("scale", "encode"),
    [
        ("weight_scale_inv", lambda weight: weight.to(torch.float8_e4m3fn).bfloat16()),
        ("weight_quantizer._scale", lambda weight: (100 * weight).round()),
        ("input_quantizer._pre_quant_scale", lambda weight: weight),
    ],
)
def test_a_scale_that_the_weights_need_is_refused(bench, scale, encode):
    state = bench.train().state_dict()
    state |= {f"{LINEAR}.weight": encode(state[f"{LINEAR}.weight"]), f"{LINEAR}.{scale}": torch.ones(1)}
    with pytest.raises(ModelError, match=scale):
        convert(bench, state)


@pytest.mark.parametrize("value", [0.0, 0.5])
def test_a_routing_bias_draws_a_warning_unless_it_is_zero(bench, value):
    report = convert(bench, bench.train().state_dict() | {f"{LAYER}.mlp.expert_bias": torch.full((4,), value)})
    assert ("routing-bias-skipped" in codes(report, "warning")) == bool(value)


def test_a_module_of_the_user_s_own_is_written_whole_whatever_its_names(bench):
    head = {"head.weight": torch.randn(2, 4), "head.output_scale": torch.ones(1)}
    convert(bench, bench.train().state_dict() | head)
    assert_same_tensors(load_file(bench.output / "extra/head.safetensors"), head)
