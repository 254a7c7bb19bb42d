"""What trainers keep inside a layer is set aside, unless the model needs it."""

import re

import pytest
import torch

from fsdp_convert.checkpoint.fates import Fate, Reason
from tests.checkpoint.reading import texts
from tests.namings.tables import numbered, renamed

LINEAR = "model.layers.0.mlp.up_proj"
BUFFERS = [
    "weight_fake_quant.scale",
    "weight_fake_quant.activation_post_process.min_val",
    "weight_fake_quantizer.zero_point",
    "input_quantizer._amax",
    "fp8_amax_history_x",
    "act_scale",
    "weight_scale",
    "weight_zero_point",
]


@pytest.mark.parametrize("module", [LINEAR, "layers.0.attention.wo"])
def test_quantisers_buffers_beside_full_precision_weights_are_set_aside(module):
    buffers = {f"{module}.{name}": torch.ones(1) for name in BUFFERS}
    result = renamed({f"{module}.weight": numbered(8, 8)} | buffers)
    assert result.set_aside == dict.fromkeys(buffers, Fate(Reason.LAYER_STATE))
    assert "quantisers' state" in texts(result.notes) and "warning" not in texts(result.notes)


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv", "weight_quantizer._scale"])
@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("weight", numbered(8, 8).to(torch.float8_e4m3fn)),
        ("weight", numbered(8, 8).to(torch.float8_e4m3fn).bfloat16()),
        ("weight", numbered(8, 8).round()),
        ("weight_packed", numbered(8, 8).int()),
    ],
)
def test_the_scale_of_quantised_weights_is_kept(name, codes, scale):
    assert not renamed({f"{LINEAR}.{name}": codes, f"{LINEAR}.{scale}": torch.ones(1)}).set_aside


def test_a_scale_that_was_folded_into_the_weights_is_kept():
    state = {f"{LINEAR}.weight": numbered(8, 8), f"{LINEAR}.input_quantizer._pre_quant_scale": numbered(8)}
    assert not renamed(state).set_aside


@pytest.mark.parametrize("name", [f"{LINEAR}.weight_scale", "model.layers.0.feed_forward.expert_bias"])
def test_the_model_s_own_tensors_are_kept(name):
    assert not renamed({f"module.{name}": numbered(4)}, model_names=[name]).set_aside


@pytest.mark.parametrize("key", ["model.layers.0.mlp.expert_bias", "blocks.0.feed_forward_moe.router.score_bias"])
def test_a_routing_bias_draws_a_warning_unless_it_is_zero(key):
    zero, trained = renamed({key: torch.zeros(4)}), renamed({key: numbered(4)})
    assert list(zero.set_aside) == list(trained.set_aside) == [key] and not zero.notes
    assert re.search("warning: .*routing bias.*other experts", texts(trained.notes))


def test_any_quantiser_or_observer_within_a_projection_is_set_aside():
    buffers = {f"{LINEAR}.{name}": torch.ones(1) for name in ("quantizer.scale", "observer.min_val")}
    assert renamed({f"{LINEAR}.weight": numbered(8, 8)} | buffers).set_aside.keys() == buffers.keys()
