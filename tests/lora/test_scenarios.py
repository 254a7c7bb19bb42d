"""Every option comes back, as an adapter and merged, and computes what the live, unmerged model does."""

import itertools
import os

import pytest

from tests.lora.runs import STYLES, Scenario, lora
from tests.lora.scenarios import LORA, OTHER_METHODS, marian
from tests.training.assertions import codes

# The keys of both heads are the same, so without a config only the frozen weights can tell them apart.
_AMBIGUOUS = {("bert-tagger", "adapter-alone")}
_TRICKY_WITH_BASE = {"bert-tagger", "bias-all", "bias-lora-only", "ia3-named", "pissa", "tokens-tied", "vera"}


def _savings():
    """All combinations take minutes, so only the `long` profile runs them. Otherwise the scenarios take turns."""
    for index, (name, scenario) in enumerate((LORA | OTHER_METHODS).items()):
        combinations = []
        for style, optimizer in itertools.product(STYLES, (False, True)):
            needs_config = scenario.needs_config or (name, style) in _AMBIGUOUS
            combinations += [(style, optimizer, config) for config in sorted({needs_config, True})]
        if os.environ.get("HYPOTHESIS_PROFILE") != "long":
            hardest = [combination for combination in combinations if combination[2] == scenario.needs_config]
            combinations = [hardest[index % len(hardest)]]
            combinations += [("with-base", False, scenario.needs_config)] * (name in _TRICKY_WITH_BASE)
        for style, optimizer, config in dict.fromkeys(combinations):
            label = "-".join([name, style, *["optimizer"] * optimizer, *["config"] * config])
            yield pytest.param(name, style, optimizer, config, id=label)


@pytest.mark.parametrize(("name", "style", "optimizer", "config"), list(_savings()))
def test_adapter_and_merge_compute_what_the_live_model_does(start, name, style, optimizer, config):
    run = start(name)
    checkpoint = run.save(style, optimizer=optimizer, config=config)
    adapter, merged = run.convert(checkpoint), run.convert(checkpoint, merge=True)
    run.assert_adapter(adapter)
    run.assert_merged(merged)
    # PEFT merges and unmerges attention in each forward pass, which rounds its frozen weights.
    assert "frozen-differ" not in codes(adapter) or name == "torch-attention"
    assert "trained-weights-unsaved" not in codes(adapter)


@pytest.mark.parametrize("rows", [80, 61])
def test_a_merge_keeps_the_base_s_bias_on_the_logits_of_a_resized_model(start, rows):
    run = start(Scenario(lora(target_modules=["q_proj"]), marian, vocab_size=rows))
    run.assert_merged(run.convert(run.save(), merge=True))


@pytest.mark.parametrize("name", ["rslora", "alpha-pattern", "pissa"])
def test_what_the_keys_cannot_show_is_wrong_without_its_config_and_said_to_be_assumed(start, name):
    run = start(name)
    report = run.convert(run.save(), merge=True)
    assert "plain-lora-assumed" in codes(report, "assumption")
    with pytest.raises(AssertionError, match="not close"):
        run.assert_merged(report)
