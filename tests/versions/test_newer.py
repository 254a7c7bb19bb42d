"""What a later release wrote is converted rightly, or is refused with a pointer to an isolated install."""

import json

import pytest
import torch

from fsdp_convert.errors import ModelError
from tests.skeleton.bench import edit_json, said
from tests.training import models
from tests.training.assertions import assert_same_tensors, note_text, tensors_on_disk
from tests.training.versions import has
from tests.versions import test_adapters
from tests.versions.checks import assert_all_passed
from tests.versions.test_models import convert, fine_tuned

pytestmark = pytest.mark.slow


def before(library, release):
    return pytest.mark.skipif(has(library, release), reason=f"{library} {release} reads this")


def assert_needs_newer(library, function, *args, **options):
    with pytest.raises(ModelError, match=f"(?s){library}.*pipx install") as raised:
        function(*args, **options)
    assert "--base" not in str(raised.value)


def spell_rope(folder, version, theta):
    """Rewrite the config as that major version of transformers saves it."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}} if version == 5 else {"rope_theta": theta}
    edit_json(folder / "config.json", without=("rope_parameters", "rope_theta", "rope_scaling"))
    edit_json(folder / "config.json", transformers_version=f"{version}.50.0", **rope)


def test_an_unknown_model_type(tmp_path):
    live = fine_tuned(models.llama, tmp_path / "base")
    edit_json(tmp_path / "base/config.json", model_type="next_years")
    assert_needs_newer("transformers", convert, live.state_dict(), tmp_path)


def test_an_unknown_model_type_inside_a_known_one(tmp_path):
    live = fine_tuned(models.llava, tmp_path / "base")
    edit_json(tmp_path / "base/config.json", text_config={"model_type": "next_years"})
    assert_needs_newer("transformers", convert, live.state_dict(), tmp_path)


@before("transformers", "5")
def test_fused_experts(tmp_path):
    state = fine_tuned(models.mixtral, tmp_path / "base").state_dict()
    state = {name: value for name, value in state.items() if ".experts." not in name}
    fused = {f"model.layers.{n}.mlp.experts.gate_up_proj": torch.zeros(4, 80, 16) for n in range(2)}
    assert_needs_newer("transformers", convert, state | fused, tmp_path)


@before("transformers", "5.27")
def test_a_renamed_head_is_not_left_out_of_a_smaller_class(tmp_path):
    state = fine_tuned(models.llama, tmp_path / "base").state_dict()
    state["next_years_head.weight"] = state.pop("lm_head.weight")
    assert_needs_newer("transformers", convert, state, tmp_path)


def test_the_head_of_neox_converts_under_its_later_name(tmp_path):
    live = fine_tuned(models.neox, tmp_path / "base")
    state = {name.replace("embed_out.", "lm_head."): value for name, value in live.state_dict().items()}
    assert_all_passed(convert(state, tmp_path), "forward")
    assert_same_tensors(type(live).from_pretrained(tmp_path / "out").state_dict(), live.state_dict())


@pytest.mark.parametrize("theta", [500.0, 900.0])
@pytest.mark.parametrize(("base_version", "own_version"), [(4, 5), (5, 4), (5, 5)])
def test_the_trained_rope_survives_either_spelling(tmp_path, base_version, own_version, theta):
    live = fine_tuned(models.llama, tmp_path / "base")
    live.config.save_pretrained(tmp_path / "checkpoint")
    spell_rope(tmp_path / "base", base_version, 500.0)
    spell_rope(tmp_path / "checkpoint", own_version, theta)
    if own_version == 4:  # it keeps the field that it does not read
        edit_json(tmp_path / "checkpoint/config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    report = convert(live.state_dict(), tmp_path)
    written = json.loads((tmp_path / "out/config.json").read_text())
    levels = (written, written.get("rope_parameters", {}))
    assert {level["rope_theta"] for level in levels if "rope_theta" in level} == {theta}
    is_ignored = "rope_theta" not in written and not has("transformers", "5")
    assert ("rope_theta" in note_text(report, "newer-config")) == is_ignored


@before("transformers", "5")
def test_a_t5_that_version_5_saved_keeps_its_own_head(tmp_path):
    live = fine_tuned(lambda: models.t5(tie_word_embeddings=False), tmp_path / "base")
    fields = {"tie_word_embeddings": True, "scale_decoder_outputs": False, "transformers_version": "5.6.0"}
    edit_json(tmp_path / "base/config.json", **fields)
    assert "tie_word_embeddings" in said(convert(live.state_dict(), tmp_path), "warning")
    assert torch.equal(tensors_on_disk(tmp_path / "out")["lm_head.weight"], live.lm_head.weight)


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({"peft_type": "NEXT_YEARS"}),
        pytest.param({"use_next_years_lora": True}),
        pytest.param({"alora_invocation_tokens": [5]}, marks=before("peft", "0.18")),
    ],
)
def test_an_unknown_peft_feature_is_not_merged_as_plain_lora(tmp_path, fields):
    test_adapters.train_adapter(tmp_path, models.llama)
    edit_json(tmp_path / "config/adapter_config.json", **fields)
    assert_needs_newer("peft", test_adapters.convert, tmp_path, "out", merge=True, adapter_config=tmp_path / "config")


@before("peft", "0.19")
@pytest.mark.skipif(not has("transformers", "5"), reason="needs fused experts")
def test_experts_that_a_later_peft_adapted_the_other_way_round(tmp_path):
    test_adapters.train_adapter(tmp_path, models.mixtral, **test_adapters.ON_EXPERTS)
    edit_json(tmp_path / "config/adapter_config.json", peft_version="0.19.0")
    assert_needs_newer("peft", test_adapters.convert, tmp_path, "out", merge=True, adapter_config=tmp_path / "config")
