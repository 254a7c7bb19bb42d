"""The verbs, from Python."""

import inspect
import json

import pytest

import fsdp_convert
from tests.training.assertions import assert_same_model

VERBS = ["convert", "convert_steps", "inspect", "verify", "prepare_resume", "load_model", "average", "watch"]


def test_the_verbs_return_reports_and_print_nothing(case, tmp_path, capfd):
    saved, output = case("llama-full"), tmp_path / "out"
    capfd.readouterr()
    reports = [
        fsdp_convert.inspect(saved.checkpoint),
        fsdp_convert.convert(saved.checkpoint, base=saved.base, output=output),
        fsdp_convert.verify(output),
        fsdp_convert.prepare_resume(saved.checkpoint, base=saved.base, output=tmp_path / "resume"),
    ]
    assert tuple(capfd.readouterr()) == ("", "")
    assert [type(report).__name__ for report in reports] == ["InspectReport", "Report", "VerifyReport", "Report"]
    assert all(json.dumps(report.to_dict()) for report in reports)
    assert_same_model(saved, output)


def test_several_steps_go_on_past_one_that_fails(case, tmp_path):
    saved = case("run-folder")
    reports = fsdp_convert.convert_steps(saved.checkpoint, base=saved.base, step=[3, 4], output=tmp_path, dry_run=True)
    assert [report.status for report in reports] == ["failed", "planned"]


@pytest.mark.parametrize("verb", VERBS)
def test_each_verb_shows_its_keywords_and_raises_the_packages_errors(verb, tmp_path):
    assert "base" in inspect.signature(getattr(fsdp_convert, verb)).parameters
    with pytest.raises(fsdp_convert.UsageError, match="--step"):
        getattr(fsdp_convert, verb)(tmp_path, step="soon")
    with pytest.raises(TypeError, match="bsae"):
        getattr(fsdp_convert, verb)(tmp_path, bsae="b")


@pytest.mark.parametrize(
    "options", [{"dtype": "int4"}, {"peft": True, "merge": True}, {"step": "all"}, {"output": ""}, {"threads": 0}]
)
def test_options_are_checked_before_anything_is_read(options, tmp_path):
    with pytest.raises(fsdp_convert.UsageError):
        fsdp_convert.convert(tmp_path / "absent", **options)


def test_an_absent_checkpoint_is_a_conversion_error(tmp_path):
    with pytest.raises(fsdp_convert.ConversionError, match="absent"):
        fsdp_convert.convert(tmp_path / "absent")


def test_every_public_name_exists():
    assert all(hasattr(fsdp_convert, name) for name in fsdp_convert.__all__)
