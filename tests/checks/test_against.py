"""`verify OUT --against CKPT`, for our folders and other tools'."""

import shutil

import peft
import pytest
import torch
from accelerate.utils import merge_fsdp_weights
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert.errors import ModelError, VerificationError
from tests.checks.outputs import (
    DOWN,
    QUERY,
    checkpoint_of,
    convert,
    edit_json,
    edit_weights,
    noted,
    passed,
    saved_by_transformers,
    saved_in,
    verify,
)
from tests.training.assertions import codes, note_text


@pytest.mark.parametrize(
    ("name", "options", "losses"),
    [
        ("llama-full", {}, ["optimizer", "trainer"]),
        ("llama-mixed-precision", {}, ["optimizer", "trainer", "float32"]),
        ("llama-full", {"raw": True}, ["optimizer", "trainer"]),
        ("neox-lora-train", {}, ["optimizer", "trainer"]),
        ("neox-lora-train", {"merge": True}, ["optimizer", "trainer", "adapter"]),
        ("value-head", {}, []),
    ],
    ids=str,
)
def test_it_says_what_deleting_the_checkpoint_would_lose(case, tmp_path, name, options, losses):
    convert(case(name), tmp_path / "out", verify="tensors", **options)
    report = verify(case(name), tmp_path / "out")
    assert {"files", "values", "second reading"} <= passed(report).keys()
    assert all(named in loss for named, loss in zip(losses, report.only_in_checkpoint, strict=True))


def test_an_adapter_whose_frozen_weights_are_not_the_bases_is_refused(case, tmp_path):
    convert(case("neox-lora-train-save-state"), tmp_path / "out", verify="tensors")
    with pytest.raises(VerificationError, match="--merge"):
        verify(case("neox-lora-train-save-state"), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama-full", {}), ("neox-lora-train", {}), ("neox-lora-train-save-state", {"merge": True})],
    ids=str,
)
def test_our_own_output_needs_no_options(case, tmp_path, name, options):
    convert(case(name), tmp_path / "out", verify="tensors", **options)
    report = fsdp_convert.verify(tmp_path / "out", against=case(name).checkpoint)
    assert {"values", "logits"} <= passed(report).keys()
    assert report.fidelity.update_kept in (None, 1.0) and "equals-base" not in codes(report)
    assert codes(report, "assumption")


def test_the_recorded_step_is_found_in_a_run_folder(case, tmp_path):
    convert(case("run-folder"), tmp_path / "out", step=8, verify="tensors")
    assert verify(case("run-folder"), tmp_path / "out").source.step == 8
    with pytest.raises(VerificationError, match="checkpoint-12"):
        verify(case("run-folder"), tmp_path / "out", step=12)


def test_the_command_prints_the_losses_or_the_faults(case, cli, tmp_path):
    trained = case("llama-full")
    words = ("--against", trained.checkpoint, "--base", trained.base)
    assert "optimizer" in cli("verify", trained.truth / "model", *words).succeeded().stdout
    cli("verify", trained.base, *words).refused("model.embed_tokens.weight")


@pytest.mark.parametrize("has_base", [True, False])
class TestOtherTools:
    def options(self, has_base):
        return {} if has_base else {"base": None}

    @pytest.mark.parametrize(("name", "part"), [("llama-full", "model"), ("neox-lora-train", "adapter")])
    def test_save_pretrained(self, case, tmp_path, name, part, has_base):
        folder = saved_by_transformers(case(name), tmp_path, part)
        if part == "adapter":
            edit_json(folder / "adapter_config.json", base_model_name_or_path=str(case(name).base))
        report = verify(case(name), folder, **self.options(has_base))
        assert {"values", "logits"} <= passed(report).keys() and not noted(report)

    @pytest.mark.parametrize("name", ["llama-full", "neox-lora-train"])
    def test_accelerate_merge_weights(self, case, tmp_path, name, has_base):
        merge_fsdp_weights(str(case(name).shards), str(tmp_path))
        assert "values" in passed(verify(case(name), tmp_path, **self.options(has_base)))
        dropped = []
        edit_weights(tmp_path, lambda tensors: dropped.append(tensors.popitem()[0]))
        with pytest.raises(VerificationError) as refusal:
            verify(case(name), tmp_path, **self.options(has_base))
        assert dropped[0].removeprefix("model.") in str(refusal.value)


def _merged_by_peft(trained, parent, dtype, **changes):
    adapter = saved_by_transformers(trained, parent, "adapter")
    edit_json(adapter / "adapter_config.json", **changes)
    model = peft.PeftModel.from_pretrained(trained.untrained().to(dtype), adapter, autocast_adapter_dtype=False)
    model.merge_and_unload().save_pretrained(parent / "merged")
    return parent / "merged"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["lora-bf16-base", "neox-lora-train", "neox-lora-train-save-state"])
def test_pefts_merge_passes_only_with_the_trained_alpha(case, tmp_path, name, dtype):
    trained = case(name)
    assert "logits" in passed(verify(trained, _merged_by_peft(trained, tmp_path / "right", dtype)))
    wrong = _merged_by_peft(trained, tmp_path / "wrong", dtype, lora_alpha=trained.lora["lora_alpha"] * 4 / 3)
    with pytest.raises(VerificationError, match="lora_alpha"):
        verify(trained, wrong)


def test_a_merge_that_was_skipped_shows_though_it_moves_weights_by_one_bit(case, tmp_path):
    trained = case("lora-bf16-base")
    with pytest.raises(VerificationError, match="lora_alpha"):
        verify(trained, shutil.copytree(trained.base, tmp_path / "unmerged"), lora_alpha=0.1)


def test_a_merge_needs_the_alpha_and_the_base(case):
    trained = case("neox-lora-train")
    with pytest.raises(ModelError, match="--lora-alpha"):
        verify(trained, trained.truth / "model", lora_alpha=None)
    with pytest.raises(ModelError, match="--base"):
        verify(trained, trained.truth / "model", base=None)


def _swap_shards(tensors, _base):
    first, second, third = tensors[DOWN].split(6)
    tensors[DOWN] = torch.cat([second, first, third])


def _one_bit(tensors, _base):
    tensors[DOWN].view(torch.int32)[-1, -1] ^= 1


FAULTS = {
    "swapped shards": (_swap_shards, DOWN),
    "one bit": (_one_bit, DOWN),
    "transposed square": (lambda tensors, _: tensors[QUERY].t_(), QUERY),
    "transposed": (lambda tensors, _: tensors[DOWN].t_(), DOWN),
    "dropped": (lambda tensors, _: tensors.pop(DOWN), DOWN),
    "NaN": (lambda tensors, _: tensors[DOWN][0].fill_(torch.nan), DOWN),
    "integers": (lambda tensors, _: tensors.update({DOWN: tensors[DOWN].char()}), DOWN),
    "base's": (lambda tensors, base: tensors.update({DOWN: base[DOWN]}), DOWN),
}


@pytest.mark.parametrize(("fault", "has_base"), [*((fault, True) for fault in FAULTS), ("one bit", False)])
def test_a_spoilt_tensor_is_named(case, tmp_path, fault, has_base):
    trained, (spoil, expected) = case("llama-full"), FAULTS[fault]
    folder = saved_by_transformers(trained, tmp_path)
    edit_weights(folder, lambda tensors: spoil(tensors, load_file(trained.base / "model.safetensors")))
    with pytest.raises(VerificationError) as refusal:
        verify(trained, folder, base=trained.base if has_base else None)
    assert [name for name in trained.state() if name in str(refusal.value)] == [expected]


def test_another_tools_overflow_is_no_rounding(case, tmp_path):
    trained = case("llama-full")
    weights, folder = trained.state(), saved_in(torch.float16, trained, tmp_path)
    weights[DOWN][0, 0] = 7e4
    edit_weights(folder, lambda tensors: tensors.update({DOWN: weights[DOWN].half()}))
    with pytest.raises(VerificationError, match=DOWN):
        fsdp_convert.verify(folder, against=checkpoint_of(weights, tmp_path), base=trained.base)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_right_tensors_with_a_wrong_config_fail(case, tmp_path, dtype):
    folder = saved_in(dtype, case("llama-full"), tmp_path)
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    with pytest.raises(VerificationError, match="rope_theta"):
        verify(case("llama-full"), folder)


def test_the_checkpoints_own_config_is_believed_before_the_outputs(case, tmp_path):
    trained = case("llama-full")
    checkpoint, folder = checkpoint_of(trained.state(), tmp_path), saved_by_transformers(trained, tmp_path)
    shutil.copy(folder / "config.json", checkpoint)
    edit_json(folder / "config.json", hidden_act="relu")
    with pytest.raises(VerificationError, match="hidden_act"):
        fsdp_convert.verify(folder, against=checkpoint)


def test_a_setting_that_a_short_input_cannot_show_is_a_warning(case, tmp_path):
    folder = saved_by_transformers(case("llama-full"), tmp_path)
    edit_json(folder / "config.json", max_position_embeddings=4096, use_cache=False, pad_token_id=2)
    warning = note_text(verify(case("llama-full"), folder), "config-differs")
    assert "max_position_embeddings" in warning and "use_cache" not in warning and "pad_token_id" not in warning
    with pytest.raises(VerificationError, match="--strict"):
        verify(case("llama-full"), folder, strict=True)


@pytest.mark.parametrize("has_weights", [True, False])
def test_an_adapter_with_another_alpha_fails_even_if_it_cannot_run(case, tmp_path, has_weights):
    trained = case("neox-lora-train")
    base = shutil.copytree(
        trained.base, tmp_path / "base", ignore=lambda *_: [] if has_weights else ["model.safetensors"]
    )
    folder = saved_by_transformers(trained, tmp_path, "adapter")
    edit_json(folder / "adapter_config.json", lora_alpha=32)
    with pytest.raises(VerificationError, match=r"lora_alpha.*32.*24"):
        verify(trained, folder, base=base)


def test_an_adapter_does_not_hold_a_full_fine_tune(case):
    with pytest.raises(VerificationError, match="truth/adapter"):
        verify(case("llama-full"), case("lora-bf16-base").truth / "adapter")


def test_a_head_beside_the_model_is_compared_or_reported_lost(case, tmp_path):
    trained = case("value-head")
    assert "v_head.summary.weight" in " ".join(verify(trained, trained.truth / "model").only_in_checkpoint)
    convert(trained, tmp_path / "out", verify="tensors")
    edit_weights(tmp_path / "out/extra", lambda tensors: tensors["v_head.summary.weight"].neg_())
    with pytest.raises(VerificationError, match="v_head"):
        verify(trained, tmp_path / "out")


def test_weights_carried_from_the_base_pass_without_it(case, tmp_path):
    trained = case("llama-full")
    base = shutil.copytree(trained.base, tmp_path / "base")
    edit_weights(base, lambda tensors: tensors.update({"mtp.weight": torch.ones(3)}))
    convert(trained, tmp_path / "out", base=base, verify="tensors")
    assert "mtp.weight" in load_file(tmp_path / "out/model.safetensors")
    assert "values" in passed(verify(trained, tmp_path / "out", base=None))


def test_pefts_dora_merge_in_bfloat16_passes_only_with_the_trained_alpha(case, tmp_path):
    base = case("llama-full")
    model = peft.get_peft_model(base.untrained(), peft.LoraConfig(r=4, lora_alpha=12, use_dora=True))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1, generator=torch.Generator().manual_seed(0))
    options = {"against": checkpoint_of(peft.get_peft_model_state_dict(model), tmp_path), "base": base.base}
    model.bfloat16().merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "logits" in passed(fsdp_convert.verify(tmp_path / "merged", lora_alpha=12, **options))
    with pytest.raises(VerificationError, match="lora_alpha"):
        fsdp_convert.verify(tmp_path / "merged", lora_alpha=16, **options)
