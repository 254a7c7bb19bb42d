"""Models that the installed libraries, or older ones, have trained."""

import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.skeleton import bench
from tests.training import models
from tests.training.assertions import assert_same_model, assert_same_tensors, tensors_on_disk
from tests.training.recipe import Recipe
from tests.training.recipes.dcp import with_dcp
from tests.training.synthetic import write_trainer_checkpoint
from tests.versions.checks import assert_all_passed

pytestmark = pytest.mark.slow
OLD_CASES = ["old-mixtral", "old-t5-resized", "old-llama-local-state-dict", "old-llama-per-rank-sharded-tensor"]
# Between them: ties made in three ways, fused experts, moved prefixes, and weight norm.
BUILDERS = [models.tied_qwen2, models.neox, models.mixtral, models.t5, models.llava, bench.bert, bench.wav2vec2]


def nudged(model):
    """Move every trainable weight a little, as training does."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def fine_tuned(build, base):
    build().save_pretrained(base)
    return nudged(type(build()).from_pretrained(base))


def convert(state, folder, **options):
    checkpoint = write_trainer_checkpoint(state, folder / "checkpoint")
    return fsdp_convert.convert(checkpoint, base=folder / "base", output=folder / "out", device="cpu", **options)


def test_a_checkpoint_from_real_ranks_converts(case, cli):
    trained = case(Recipe("installed-versions", with_dcp, world_size=2))
    result = cli.inline(*trained.arguments(), "-o", "out", "--verify", "full", "--strict", "--json").succeeded()
    assert {check["status"] for check in result.json_lines()[0]["checks"]} == {"passed"}
    assert_same_model(trained, cli.cwd / "out")


@pytest.mark.parametrize("name", OLD_CASES)
def test_a_checkpoint_from_older_libraries_converts(case, tmp_path, name):
    old = case(name)
    report = fsdp_convert.convert(old.checkpoint, base=old.base, output=tmp_path / "out", dtype="keep")
    assert_all_passed(report, "forward")
    assert_same_model(old, tmp_path / "out")


@pytest.mark.parametrize("build", BUILDERS)
def test_the_output_holds_what_save_pretrained_writes(tmp_path, build):
    live = fine_tuned(build, tmp_path / "base")
    live.save_pretrained(tmp_path / "truth")
    assert_all_passed(convert(live.state_dict(), tmp_path, verify="full"), "forward")
    assert tensors_on_disk(tmp_path / "out").keys() == tensors_on_disk(tmp_path / "base").keys()
    found, wanted = (type(live).from_pretrained(tmp_path / name).state_dict() for name in ("out", "truth"))
    assert_same_tensors(found, wanted)


@pytest.mark.parametrize("build", [models.tied_qwen2, models.llava, bench.bert])
def test_a_base_without_weights_gives_the_names_of_save_pretrained(tmp_path, build):
    live = build()
    live.save_pretrained(tmp_path / "truth")
    live.config.save_pretrained(tmp_path / "base")
    convert(live.state_dict(), tmp_path)
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), tensors_on_disk(tmp_path / "truth"))


def test_a_classifier_on_a_headless_base_with_gamma_and_beta_loads(tmp_path):
    base = bench.Bench(tmp_path).publish(bench.bert(tf.BertModel))
    stored = tensors_on_disk(base.base).items()
    base.replace_base_weights({name.replace("LayerNorm.weight", "LayerNorm.gamma"): value for name, value in stored})
    live = nudged(tf.BertForSequenceClassification.from_pretrained(base.base))
    assert_all_passed(convert(live.state_dict(), tmp_path, model_class=type(live).__name__), "forward")
    assert_same_tensors(type(live).from_pretrained(tmp_path / "out").state_dict(), live.state_dict())


def test_a_broken_tie_is_written_to_the_config(tmp_path):
    live = bench.untie_head(fine_tuned(models.tied_qwen2, tmp_path / "base"))
    assert_all_passed(convert(live.state_dict(), tmp_path), "forward")
    assert_same_tensors(type(live).from_pretrained(tmp_path / "out").state_dict(), live.state_dict())


def test_a_loaded_model_generates_as_the_live_one(tmp_path):
    live = fine_tuned(models.tied_qwen2, tmp_path / "base")
    checkpoint = write_trainer_checkpoint(live.state_dict(), tmp_path / "checkpoint")
    loaded = fsdp_convert.load_model(checkpoint, base=tmp_path / "base", device="cpu")
    assert torch.equal(*(model.generate(bench.IDS, max_new_tokens=4) for model in (loaded, live)))


def test_what_the_loader_keeps_in_float32_is_not_rounded(tmp_path):
    convert(fine_tuned(models.t5, tmp_path / "base").state_dict(), tmp_path, dtype="float16")
    wide = {name for name, value in tensors_on_disk(tmp_path / "out").items() if value.dtype == torch.float32}
    assert wide and all(name.endswith(".wo.weight") for name in wide)
