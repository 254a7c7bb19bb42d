"""`--skip-existing`, `--dry-run` and `--strict`."""

import shutil
import subprocess
import sys

import pytest
from torch.distributed.checkpoint.filesystem import SerializationFormat

from fsdp_convert.engine import writer
from fsdp_convert.errors import OutputError, VerificationError
from tests.publish.faults import snapshot
from tests.training.assertions import assert_same_model
from tests.training.synthetic import write_trainer_checkpoint
from tests.verification.outputs import DOWN, convert, edit_json


@pytest.fixture
def trained(case, tmp_path):
    return case("llama-full").copy(tmp_path)


def again(trained, output, **options):
    return convert(trained, output, skip_existing=True, **options).status


class TestSkipExisting:
    def test_an_output_that_is_up_to_date_is_not_touched(self, trained, tmp_path):
        assert again(trained, tmp_path / "out") == "written"
        before = (tmp_path / "out").stat()
        assert again(trained, tmp_path / "out", threads=1, overwrite=True) == "skipped"
        assert (tmp_path / "out").stat().st_ino == before.st_ino

    def test_it_follows_the_checkpoint_when_that_moves(self, case, trained, tmp_path):
        again(trained, tmp_path / "out")
        assert again(case("llama-full"), tmp_path / "out", base=trained.base) == "skipped"

    def test_it_does_not_import_transformers(self, trained, tmp_path):
        again(trained, tmp_path / "out")
        words = ["-X", "importtime", "-m", "fsdp_convert", *trained.arguments(), "-o", "out", "--skip-existing"]
        result = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "is up to date" in result.stdout and "torch" in imported and "transformers" not in imported

    @pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"raw": True}, {"max_shard_size": "9kB"}], ids=str)
    def test_other_options_need_overwrite(self, trained, tmp_path, options):
        again(trained, tmp_path / "out")
        with pytest.raises(OutputError, match=f"differs in --{next(iter(options)).replace('_', '-')}.*--overwrite"):
            again(trained, tmp_path / "out", **options)
        assert again(trained, tmp_path / "out", overwrite=True, **options) == "written"
        assert again(trained, tmp_path / "out", **options) == "skipped"

    @pytest.mark.parametrize("options", [{"verify": "full"}, {"strict": True}], ids=str)
    def test_more_checks_are_run_on_the_output_as_it_is(self, trained, tmp_path, options):
        again(trained, output := tmp_path / "out")
        before = snapshot(output)
        report = convert(trained, output, skip_existing=True, **options)
        assert report.status == "skipped" and snapshot(output) == before
        assert {"files", "values" if "verify" in options else "forward"} <= {check.name for check in report.checks}
        weights = before["model.safetensors"]
        (output / "model.safetensors").write_bytes(weights[:-4] + bytes([weights[-4] ^ 1]) + weights[-3:])
        with pytest.raises(VerificationError):
            again(trained, output, **options)

    def test_fewer_checks_need_none(self, trained, tmp_path):
        again(trained, tmp_path / "out", strict=True)
        assert convert(trained, tmp_path / "out", skip_existing=True, verify="tensors").checks == []

    @pytest.mark.parametrize(
        ("first", "idle"),
        [({}, {"peft": True}), ({}, {"lora_alpha": 8}), ({"raw": True}, {"model_class": "A"})],
        ids=str,
    )
    def test_an_option_without_effect_is_named_and_does_not_fail(self, trained, tmp_path, first, idle):
        again(trained, tmp_path / "out", **first)
        report = convert(trained, tmp_path / "out", skip_existing=True, **first, **idle)
        assert report.status == "skipped" and f"--{next(iter(idle)).replace('_', '-')}" in str(report.notes)

    def test_an_option_that_was_not_given_is_not_named(self, case, tmp_path):
        again(adapter := case("neox-lora-train"), tmp_path / "out", lora_alpha=8)
        assert "no effect" not in str(convert(adapter, tmp_path / "out", skip_existing=True, lora_alpha=8).notes)

    @pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
    def test_a_save_that_differs_in_one_value_is_another_checkpoint(self, trained, tmp_path):
        weights = trained.state()
        write_trainer_checkpoint(weights, trained.checkpoint)
        again(trained, tmp_path / "out")
        weights[DOWN][-1, -1] += 1
        write_trainer_checkpoint(weights, trained.checkpoint)
        with pytest.raises(OutputError, match="another checkpoint"):
            again(trained, tmp_path / "out")

    @pytest.mark.parametrize(
        ("change", "phrase"),
        [
            (lambda trained, _: edit_json(trained.base / "config.json", hidden_act="relu"), "differs in --base"),
            (lambda trained, _: shutil.copy(trained.base / "config.json", trained.checkpoint), "config.json or"),
            (lambda _, output: (output / "model.safetensors").write_bytes(b""), "model.safetensors has 0 bytes"),
            (lambda _, output: (output / "conversion.json").unlink(), "no conversion.json"),
            (lambda _, output: (output / "conversion.json").write_text("{"), "cannot be read"),
        ],
        ids=["base", "own config", "weights", "no record", "damaged record"],
    )
    def test_it_says_why_an_output_is_not_kept(self, trained, tmp_path, change, phrase):
        again(trained, tmp_path / "out")
        change(trained, tmp_path / "out")
        with pytest.raises(OutputError, match=phrase):
            again(trained, tmp_path / "out")

    def test_an_edited_adapter_config_is_another_option(self, case, tmp_path):
        trained = case("neox-lora-train").copy(tmp_path)
        options = {"lora_alpha": None, "adapter_config": trained.truth / "adapter"}
        again(trained, tmp_path / "out", **options)
        edit_json(trained.truth / "adapter/adapter_config.json", lora_alpha=8)
        with pytest.raises(OutputError, match="differs in --adapter-config"):
            again(trained, tmp_path / "out", **options)

    def test_a_corrected_alpha_is_not_replaced_by_the_guess(self, case, tmp_path):
        again(case("neox-lora-train"), tmp_path / "out", lora_alpha=None)
        edit_json(tmp_path / "out/adapter_config.json", lora_alpha=24)
        assert again(case("neox-lora-train"), tmp_path / "out", lora_alpha=None, overwrite=True) == "skipped"

    def test_a_sweep_converts_only_the_new_steps(self, case, cli, tmp_path):
        trained = case("run-folder")
        words = (*trained.arguments(), "-o", "all", "--skip-existing", "--json", "--step")
        cli(*words, "4,8").succeeded()
        reports = cli(*words, "all").succeeded().json_lines()
        assert [report["status"] for report in reports] == ["skipped", "skipped", "written"]
        assert_same_model(trained.variant("step-8"), tmp_path / "all/hf-checkpoint-8")


class TestDryRun:
    def test_it_writes_nothing_and_foretells_every_file(self, trained, tmp_path):
        output = tmp_path / "new/out"
        plan = convert(trained, output, dry_run=True, max_shard_size="10kB")
        assert plan.status == "planned" and not output.parent.exists()
        convert(trained, output, max_shard_size="10kB")
        assert plan.files == {name: len(data) for name, data in snapshot(output).items() if name != "conversion.json"}

    def test_it_refuses_what_the_run_would_and_replaces_nothing(self, trained, tmp_path):
        output = shutil.copytree(trained.base, tmp_path / "out")
        with pytest.raises(OutputError, match="already exists"):
            convert(trained, output, dry_run=True)
        assert convert(trained, output, dry_run=True, overwrite=True).status == "planned"
        assert snapshot(output) == snapshot(trained.base)


class TestStrict:
    @pytest.mark.parametrize("dry_run", [False, True])
    def test_a_warning_refuses_before_the_first_write(self, case, tmp_path, monkeypatch, dry_run):
        monkeypatch.setattr(writer, "_write_side_files", lambda *_: pytest.fail("it began to write"))
        with pytest.raises(VerificationError, match=r"(?s)--strict.*v_head"):
            convert(case("value-head"), tmp_path / "out", strict=True, dry_run=dry_run)
        assert not list(tmp_path.iterdir())

    def test_a_format_without_checksums_is_accepted_and_none_is_claimed(self, trained, tmp_path):
        shutil.rmtree(trained.checkpoint)
        unchecked = {"serialization_format": SerializationFormat.SAFETENSORS}
        write_trainer_checkpoint(trained.state(), trained.checkpoint, **unchecked)
        checks = convert(trained, tmp_path / "out", strict=True).checks
        assert [check.status for check in checks if check.name == "checksums"] == ["not applicable"]
