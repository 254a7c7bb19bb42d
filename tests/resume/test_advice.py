"""The lines that say how to go on."""

import json

import peft
import pytest

import fsdp_convert
from tests.resume.live import Live
from tests.training import models
from tests.training.starting import with_lora
from tests.training.synthetic import write_dcp


def code(report):
    return [line for line in report.usage if not line.startswith("#")]


@pytest.mark.parametrize(("target", "call"), [("trainer", "resume_from_checkpoint="), ("accelerate", "load_state(")])
def test_the_first_advice_needs_only_the_folder(tmp_path, target, call):
    live = Live.trained(tmp_path).save_sharded()
    assert f"{call}{str(live.output)!r}" in live.prepare(target).usage[0]


def test_no_line_loads_the_trained_weights_where_they_would_become_the_reference(tmp_path):
    live = Live.trained(tmp_path).save_sharded()
    state = {"global_step": 2, "log_history": [{"step": 2, "loss": 0.45, "rewards/chosen": 0.3}]}
    (live.checkpoint / "trainer_state.json").write_text(json.dumps(state))
    assert not code(live.prepare("trainer"))


@pytest.mark.parametrize("has_config", [True, False])
def test_the_base_is_loaded_in_the_dtype_of_training_or_in_none(tmp_path, has_config):
    models.llama().bfloat16().save_pretrained(tmp_path / "base")
    model, step = with_lora(models.llama()), tmp_path / "checkpoint-2"
    model.config.torch_dtype = "float32"
    write_dcp({"model": peft.get_peft_model_state_dict(model)}, step / "pytorch_model_fsdp_0")
    if has_config:
        fsdp_convert.save_config(model, step)
    options = {"base": tmp_path / "base", "lora_alpha": model.active_peft_config.lora_alpha, "weights_only": True}
    line = code(fsdp_convert.prepare_resume(step, target="trainer", output=tmp_path / "out", **options))[0]
    assert "bfloat16" not in line
    assert ("dtype='float32'" in line) == has_config
