"""Adapters that the installed PEFT, or an older one, has trained."""

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.skeleton.bench import IDS, STACK, TOKENS
from tests.training import models
from tests.training.assertions import assert_same_adapter
from tests.training.synthetic import write_trainer_checkpoint
from tests.training.versions import needs
from tests.versions.checks import assert_all_passed
from tests.versions.test_models import nudged

pytestmark = pytest.mark.slow


def llama4():
    """Its experts are fused in every version. Its first weight is square, so shapes cannot tell which way it lies."""
    sizes = {"intermediate_size": 8, "intermediate_size_mlp": 24, "head_dim": 8, "num_key_value_heads": 1}
    return models.randomized(tf.Llama4ForCausalLM(tf.Llama4TextConfig(**TOKENS | STACK | sizes, num_local_experts=2)))


ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = [
    pytest.param(models.neox, {}, id="plain"),
    pytest.param(models.llama, {"use_dora": True, "modules_to_save": ["lm_head"]}, id="dora"),
    pytest.param(models.tied_llama, {"trainable_token_indices": [5, 7]}, id="tokens"),
    pytest.param(models.llava, {"target_modules": ["q_proj", "linear_1"]}, id="vision"),
    pytest.param(llama4, ON_EXPERTS, id="llama4-experts", marks=needs("peft", "0.17", "target_parameters")),
    pytest.param(models.mixtral, ON_EXPERTS, id="mixtral-experts", marks=needs("transformers", "5", "fused experts")),
]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def train_adapter(folder, build, **config):
    """Leave a base, a checkpoint and the adapter's config in `folder`, and return the live model."""
    base = build()
    base.save_pretrained(folder / "base")
    live = nudged(peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=6, **config)))
    write_trainer_checkpoint(live.state_dict(), folder / "checkpoint")
    live.active_peft_config.save_pretrained(folder / "config")
    return live


def convert(folder, output, **options):
    return fsdp_convert.convert(folder / "checkpoint", base=folder / "base", output=folder / output, **options)


@pytest.mark.parametrize(("build", "config"), ADAPTERS)
def test_an_adapter_and_its_merge_give_the_live_logits(tmp_path, build, config):
    live = train_adapter(tmp_path, build, **config)
    load = type(live.get_base_model()).from_pretrained
    given = {"adapter_config": tmp_path / "config"} if "trainable_token_indices" in config else {"lora_alpha": 6}
    assert_all_passed(convert(tmp_path, "adapter", peft=True, verify="forward", **given), "forward")
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "base"), str(tmp_path / "adapter"))
    torch.testing.assert_close(logits(adapted), logits(live))
    assert_all_passed(convert(tmp_path, "merged", merge=True, **given), "forward")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), logits(live), rtol=1e-4, atol=1e-4)


def test_an_adapter_from_an_older_peft_converts(case, cli):
    old = case("old-neox-lora-adapter-only")
    cli.inline(*old.arguments(), "--peft", "-o", "out").succeeded()
    assert_same_adapter(old, cli.cwd / "out")
