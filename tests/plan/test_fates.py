"""Every stored tensor is written or has a fate, and only a whole comparison may call one the same as the base's."""

import shutil

import peft
import pytest

import fsdp_convert
from fsdp_convert.checkpoint.skip_reasons import SkipReason
from fsdp_convert.libraries.transformers.architecture import TransformersModel
from tests.libraries.training import moved
from tests.skeleton.bench import Bench, edit_json
from tests.training import models
from tests.training.assertions import codes, note_text

EMBEDDING = "model.base_model.model.model.embed_tokens.weight"


@pytest.fixture
def bench(tmp_path):
    model = models.tied_llama()
    model.resize_token_embeddings(600, mean_resizing=False)
    return Bench(tmp_path).publish(model)


def with_lora(bench):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"])
    return moved(peft.get_peft_model(bench.base_class.from_pretrained(bench.base), config))


def test_no_plan_is_made_that_loses_a_tensor(bench, monkeypatch):
    monkeypatch.setattr(TransformersModel, "name_for_disk", lambda _, tensors, base: dict(list(tensors.items())[:-1]))
    with pytest.raises(fsdp_convert.ModelError, match=r"model\.norm\.weight"):
        bench.convert(bench.train())
    assert not bench.output.exists()


def test_frozen_weights_that_equal_the_bases_are_no_loss(bench):
    assert bench.convert(with_lora(bench), lora_alpha=6, strict=True).unused[EMBEDDING] == SkipReason.FROZEN.value
    assert fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base).only_in_checkpoint == []


def test_one_changed_value_at_the_end_of_a_frozen_weight_is_found(bench):
    live = with_lora(bench)
    live.get_input_embeddings().weight.data[-1, -1] += 0.5
    report = bench.convert(live, lora_alpha=6)
    assert "frozen-differ" in codes(report, "warning")
    assert report.unused[EMBEDDING] == SkipReason.FROZEN_CHANGED.value
    with pytest.raises(fsdp_convert.VerificationError, match=r"embed_tokens|lm_head"):
        fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base)


def test_frozen_weights_are_called_unchecked_where_the_base_has_none(bench):
    live = with_lora(bench)
    (bench.base / "model.safetensors").unlink()
    assert bench.convert(live, lora_alpha=6).unused[EMBEDDING] == SkipReason.FROZEN_UNCHECKED.value


def test_verify_reads_the_files_that_a_loader_would_and_not_the_shards_beside_them(bench):
    bench.convert(bench.train(), verify="tensors")
    shutil.copy(bench.base / "config.json", bench.checkpoint)
    with pytest.raises(fsdp_convert.VerificationError, match=r"model\.safetensors"):
        fsdp_convert.verify(bench.checkpoint, against=bench.checkpoint, base=bench.base)
    shutil.copy(bench.base / "model.safetensors", bench.checkpoint)
    with pytest.raises(fsdp_convert.VerificationError):
        fsdp_convert.verify(bench.checkpoint, against=bench.checkpoint, base=bench.base)


def test_an_option_that_cannot_apply_is_named_and_fails_nothing(bench):
    report = bench.convert(bench.train(), raw=True, strict=True, tokenizer=bench.base)
    assert "--tokenizer" in note_text(report, "option-ignored")


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_local_experts", "num_labels"])
def test_a_config_past_the_limits_is_refused_before_it_is_built(bench, field):
    live = bench.train()
    edit_json(bench.base / "config.json", **{field: 10**8})
    with pytest.raises(fsdp_convert.ModelError, match=field):
        bench.convert(live)
