"""`--dry-run` and `--strict`."""

import shutil

import pytest
from torch.distributed.checkpoint.filesystem import SerializationFormat

from fsdp_convert import pipeline
from fsdp_convert.errors import OutputError, VerificationError
from tests.checks.outputs import convert
from tests.publish.faults import snapshot
from tests.training.synthetic import write_trainer_checkpoint


@pytest.fixture
def trained(case, tmp_path):
    return case("llama-full").copy(tmp_path)


@pytest.fixture
def writes(monkeypatch):
    """One entry for each conversion that has begun to write."""
    begun, write = [], pipeline.write
    monkeypatch.setattr(pipeline, "write", lambda *args, **options: begun.append(1) or write(*args, **options))
    return begun


class TestDryRun:
    def test_it_writes_nothing_and_foretells_every_file(self, trained, tmp_path):
        output = tmp_path / "new/out"
        plan = convert(trained, output, dry_run=True, max_shard_size="10kB")
        assert plan.status == "planned" and not output.parent.exists()
        convert(trained, output, max_shard_size="10kB")
        assert plan.files == {name: len(data) for name, data in snapshot(output).items() if name != "conversion.json"}

    def test_it_refuses_what_the_run_would_and_replaces_nothing(self, trained, tmp_path):
        output = shutil.copytree(trained.base, tmp_path / "out")
        with pytest.raises(OutputError, match="--overwrite"):
            convert(trained, output, dry_run=True)
        assert convert(trained, output, dry_run=True, overwrite=True).status == "planned"
        assert snapshot(output) == snapshot(trained.base)


class TestStrict:
    @pytest.mark.parametrize("dry_run", [False, True])
    def test_a_warning_refuses_before_the_first_write(self, case, tmp_path, writes, dry_run):
        with pytest.raises(VerificationError, match=r"(?s)--strict.*v_head"):
            convert(case("value-head"), tmp_path / "out", strict=True, dry_run=dry_run)
        assert not writes and not list(tmp_path.iterdir())
        convert(case("value-head"), tmp_path / "out", verify="tensors")
        assert writes

    def test_a_format_without_checksums_is_accepted_and_none_is_claimed(self, trained, tmp_path):
        shutil.rmtree(trained.checkpoint)
        unchecked = {"serialization_format": SerializationFormat.SAFETENSORS}
        write_trainer_checkpoint(trained.state(), trained.checkpoint, **unchecked)
        checks = convert(trained, tmp_path / "out", strict=True).checks
        assert [check.status for check in checks if check.name == "checksums"] == ["not applicable"]
