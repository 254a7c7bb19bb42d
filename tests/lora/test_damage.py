"""Adapters that hold no training, or only part of it."""

import pytest
import torch

from fsdp_convert import ConversionError
from tests.lora.runs import Scenario, lora
from tests.training.assertions import codes
from tests.training.synthetic import write_trainer_checkpoint

_MODULE = "base_model.model.model.layers.0.self_attn.q_proj"
_DOWN, _UP = f"{_MODULE}.lora_A.weight", f"{_MODULE}.lora_B.weight"


@pytest.mark.parametrize(("target", "factor"), [("q_proj", "lora_B"), ("embed_tokens", "lora_embedding_A")])
def test_an_adapter_that_is_still_zero_is_called_dead(start, target, factor):
    run = start(Scenario(lora(target_modules=[target])))
    checkpoint = run.save(state={key: t * (factor not in key) for key, t in run.state().items()})
    assert "untrained-adapter" in codes(run.convert(checkpoint), "warning")
    with pytest.raises(ConversionError, match="lora_B"):
        run.convert(checkpoint, merge=True, strict=True)


@pytest.mark.parametrize(("world_size", "rows"), [(3, slice(6, 12)), (1, slice(4, None))])
def test_zeros_in_whole_ranks_rows_are_reported(start, world_size, rows):
    run = start()
    state = run.state()
    state[_UP][rows] = 0
    checkpoint = write_trainer_checkpoint(state, run.new_folder("saved"), world_size)
    assert "adapter-rows-untrained" in codes(run.convert(checkpoint), "warning")


def test_ranks_that_hold_no_rows_are_no_sign_of_damage(start):
    run = start()
    assert not codes(run.convert(write_trainer_checkpoint(run.state(), run.new_folder("saved"), 12)), "warning")


@pytest.mark.parametrize("key", [_DOWN, _UP])
@pytest.mark.parametrize("piece", [torch.ones(21), torch.ones(0)], ids=["flat", "empty"])
def test_flat_or_empty_factors_are_refused_as_lost(start, key, piece):
    run = start()
    with pytest.raises(ConversionError, match=r"q_proj\.lora_"):
        run.convert(run.save(state=run.state() | {key: piece}))


def test_a_lone_factor_is_refused(start):
    run = start()
    with pytest.raises(ConversionError, match="q_proj"):
        run.convert(run.save(state={key: t for key, t in run.state().items() if key != _UP}))


def test_a_module_that_the_optimizer_trained_and_the_save_lacks_is_refused(start):
    run = start()
    with pytest.raises(ConversionError, match=r"layers\.0\.self_attn\.q_proj"):
        run.convert(run.save(state={key: t for key, t in run.state().items() if key not in (_DOWN, _UP)}))


@pytest.mark.parametrize("merge", [False, True])
def test_a_diverged_adapter_is_refused(start, merge):
    run = start()
    state = run.state()
    state[_UP][3, 1] = torch.nan
    with pytest.raises(ConversionError, match="q_proj"):
        run.convert(run.save(state=state), merge=merge)
