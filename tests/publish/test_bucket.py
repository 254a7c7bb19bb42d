"""`-o s3://...`, against moto's server."""

import itertools
import tempfile
from pathlib import Path

import pytest
import s3fs
from huggingface_hub import snapshot_download

import fsdp_convert
from fsdp_convert.errors import CheckpointError, OutputError, VerificationError
from fsdp_convert.publish.hub.push import push_folder
from tests.distributed.launcher import command
from tests.publish.faults import snapshot
from tests.publish.hub_server import running_hub
from tests.training.assertions import assert_same_model


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


def convert(trained, output, **options):
    defaults = {"base": trained.base, "max_shard_size": "20kB", "verify": "tensors"}
    return fsdp_convert.convert(trained.checkpoint, output=output, **defaults | options)


def test_a_bucket_gets_what_a_folder_gets_through_two_shards_of_disk(case, s3, bucket, tmp_path, monkeypatch):
    trained, url, poller, on_disk = case("llama-full"), f"s3://{bucket}/a [1]/out", [], []
    options = {"verify": "full", "strict": True, "max_shard_size": "6kB", "threads": 8}
    convert(trained, "local", **options)
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))

    def watch(method, path):
        on_disk.append(len(list(spool.glob("*/*.safetensors"))))
        if method == "PUT" and ".fsdp-convert" not in path:
            poller.append(Path(path).name)

    s3.before = watch
    assert convert(trained, url + "/", **options).output == url
    assert s3.objects(bucket, "a [1]/out/") == snapshot(tmp_path / "local")
    assert poller[-2:] == ["config.json", "conversion.json"] and max(on_disk) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["local", "spool"] and not list(spool.glob("fsdp*"))
    assert convert(trained, url, skip_existing=True, **options).status == "skipped"
    with pytest.raises(OutputError, match="--overwrite"):
        convert(trained, url)


@pytest.mark.slow
def test_ranks_upload_their_own_shards_and_the_result_can_be_pushed(case, s3, bucket, tmp_path):
    trained = case("llama-full")
    command([tmp_path] * 2, *trained.arguments(), "--max-shard-size", "20kB", "-o", f"s3://{bucket}").succeeded()
    with running_hub(tmp_path / "home"):
        push_folder(f"s3://{bucket}", "alice/tuned", private=None, branch=None)
        assert_same_model(trained, Path(snapshot_download("alice/tuned")))


def test_the_uploaded_bytes_are_the_ones_that_are_verified(case, s3, bucket):
    def spoil(method, path):
        if method == "PUT" and path.endswith("model.safetensors.crc32"):
            s3.before, key = lambda *_: None, path.split("/", 2)[2].replace("finished", "output").removesuffix(".crc32")
            data = s3.objects(bucket)[key]
            s3.client.put_object(Bucket=bucket, Key=key, Body=data[:-4] + bytes(4))

    s3.before = spoil
    with pytest.raises(VerificationError, match=f"s3://{bucket}/out"):
        convert(case("llama-full"), f"s3://{bucket}/out", verify="full", max_shard_size="1GB")
    assert not s3.objects(bucket)


def _fail_at_each_write(trained, s3, bucket, overwrite, stride):
    url, options = f"s3://{bucket}/out", {"raw": True, "base": None, "max_shard_size": "40kB"}

    def shown():
        return {name: data for name, data in s3.objects(bucket, "out/").items() if not name.startswith(".")}

    def reset():
        for key in s3.objects(bucket):
            s3.client.delete_object(Bucket=bucket, Key=key)
        for name, data in old.items():
            s3.client.put_object(Bucket=bucket, Key=f"out/{name}", Body=data)

    convert(trained, "old", **options | {"max_shard_size": "10kB", "dtype": "float16"})
    convert(trained, "new", **options)
    users = {"notes.txt": b"mine"} if overwrite else {}
    old, new = snapshot(Path("old")) | users if overwrite else {}, snapshot(Path("new")) | users
    for moment in itertools.count(0, stride):
        reset()
        writes = itertools.count()
        s3.before = lambda method, _, writes=writes, moment=moment: (
            method in ("PUT", "DELETE") and next(writes) >= moment
        )
        try:
            convert(trained, url, overwrite=overwrite, **options)
            break
        except OutputError as error:
            assert "Injected fault" in str(error)
        finally:
            s3.before = lambda *_: None
        found = shown()
        assert found.items() <= old.items() or found.items() <= new.items(), moment
        assert users.items() <= found.items() and ("conversion.json" not in found or found in (old, new)), moment
        convert(trained, url, overwrite=overwrite, **options)
        assert s3.objects(bucket, "out/") == new, moment
    assert moment > 8 and shown() == new


@pytest.mark.sampled(1)
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_an_outage_never_leaves_a_mix_and_the_same_command_finishes(case, s3, bucket, overwrite, stride):
    _fail_at_each_write(case("llama-full"), s3, bucket, overwrite, stride)


def test_no_unfinished_upload_of_ours_is_left_and_the_users_own_goes_on(case, s3, bucket, monkeypatch):
    monkeypatch.setattr(s3fs.core, "MANAGED_COPY_THRESHOLD", 10_000)  # larger objects are copied in parts
    for key in ("out/.fsdp-convert/killed/output/model.safetensors", "out/model.safetensors.mine"):
        s3.client.create_multipart_upload(Bucket=bucket, Key=key)
    s3.denies_part_copies = True
    with pytest.raises(OutputError, match="Injected fault"):
        convert(case("llama-full"), f"s3://{bucket}/out", max_shard_size="1GB")
    uploads = s3.client.list_multipart_uploads(Bucket=bucket)["Uploads"]
    assert [upload["Key"] for upload in uploads] == ["out/model.safetensors.mine"] and not s3.objects(bucket)


def test_a_call_makes_one_client_for_all_of_its_urls_and_the_next_call_another(case, s3, bucket, monkeypatch):
    made, make = [], s3fs.S3FileSystem.__init__
    s3.upload(case("llama-full").checkpoint, bucket, "checkpoint-2/")
    monkeypatch.setattr(s3fs.S3FileSystem, "__init__", lambda *words, **more: made.append(make(*words, **more)))
    fsdp_convert.convert(f"s3://{bucket}/checkpoint-2", raw=True, output=(url := f"s3://{s3.new_bucket()}/out"))
    assert len(made) == 1
    fsdp_convert.verify(url)
    assert len(made) == 2


def test_a_damaged_shard_ends_the_run_while_others_wait_for_disk(case, s3, bucket, tmp_path):
    trained = case("llama-full").copy(tmp_path)
    (shard := trained.shards / "__1_0.distcp").write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(CheckpointError):
        convert(trained, f"s3://{bucket}/out", max_shard_size="1kB", threads=8)
    assert not s3.objects(bucket)


def test_a_missing_bucket_and_a_checkpoints_prefix_are_refused(case, s3, bucket):
    with pytest.raises(OutputError, match="s3://no-such-bucket/out"):
        convert(case("llama-full"), "s3://no-such-bucket/out")
    s3.upload(case("llama-full").checkpoint, bucket, "run/checkpoint-2/")
    with pytest.raises(OutputError, match=f"{bucket}/run"):
        fsdp_convert.convert(f"s3://{bucket}/run/checkpoint-2", raw=True, output=f"s3://{bucket}/run", overwrite=True)
