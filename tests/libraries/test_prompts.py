"""Prompt tuning, prefix tuning and P-tuning."""

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.libraries.training import moved, run_usage, statuses
from tests.skeleton.bench import IDS, Bench
from tests.training import models

SIZES = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
CONFIGS = {
    "prompt": lambda: peft.PromptTuningConfig(**SIZES),
    "prefix": lambda: peft.PrefixTuningConfig(**SIZES),
    "projected prefix": lambda: peft.PrefixTuningConfig(**SIZES, prefix_projection=True, encoder_hidden_size=8),
    "p-tuning": lambda: peft.PromptEncoderConfig(**SIZES, encoder_hidden_size=8),
    "classifier": lambda: peft.PromptTuningConfig(**SIZES | {"task_type": "SEQ_CLS"}),
}


def trained(bench, method):
    kind = tf.LlamaForSequenceClassification if method == "classifier" else tf.LlamaForCausalLM
    live = moved(peft.get_peft_model(kind.from_pretrained(bench.base), CONFIGS[method]()), 0.1)
    live.peft_config["default"].save_pretrained(bench.base.with_name("settings"))
    return live, {"adapter_config": bench.base.with_name("settings")}


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path).publish(models.tied_llama())


@pytest.mark.sampled(4)
@pytest.mark.parametrize("whole", [False, True], ids=["adapter alone", "whole state"])
@pytest.mark.parametrize("method", CONFIGS)
def test_the_output_gives_the_live_logits(bench, method, whole):
    live, options = trained(bench, method)
    state = live.state_dict() if whole else peft.get_peft_model_state_dict(live)
    report = bench.convert(dict(state), **options, verify="full", strict=True)
    assert statuses(report)["logits"] == "passed"
    for model in (run_usage(report)["model"], fsdp_convert.load_model(bench.checkpoint, base=bench.base, **options)):
        torch.testing.assert_close(model(input_ids=IDS).logits, live(input_ids=IDS).logits)


def test_a_prompt_needs_its_config_and_cannot_be_merged(bench):
    live, options = trained(bench, "prompt")
    with pytest.raises(fsdp_convert.ModelError, match="--adapter-config"):
        bench.convert(live)
    with pytest.raises(fsdp_convert.ModelError, match="--merge"):
        bench.convert(live, **options, merge=True)
