"""Reading from and writing to SeaweedFS, a real server of the S3 protocol: `make test-seaweedfs`."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load, save_file

import fsdp_convert
from tests.storage.s3_server import S3, clients_pointed_at
from tests.training.assertions import assert_same_model

pytestmark = pytest.mark.slow
PORTS = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
SETTINGS = {
    "ip": "127.0.0.1",
    "ip.bind": "127.0.0.1",
    "master.telemetry": "false",
    "master.volumeSizeLimitMB": 1000,
    "s3.port.iceberg": 0,
    "s3.config": "s3.json",
    "volume.max": 100,
    "dir": ".",
    "filer.localSocket": "filer.socket",
    "s3.localSocket": "s3.socket",
}


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def seaweedfs(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on the PATH; conda-forge has it as seaweedfs")
    home = tmp_path_factory.mktemp("seaweedfs")
    ports = dict(zip(PORTS, free_ports(len(PORTS))))
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in (SETTINGS | ports).items())]
    with clients_pointed_at(ports["s3.port"], home), (home / "log").open("w") as log:
        keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (home / "s3.json").write_text(json.dumps({"identities": [user]}))
        variables = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
        server = subprocess.Popen(command, cwd=home, env=variables, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not is_listening(ports["s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.2)
            yield S3()
        finally:
            server.kill()
            server.wait()


def test_a_run_in_a_bucket_becomes_a_model_in_a_bucket(seaweedfs, case, tmp_path):
    trained, bucket = case("llama-full"), "training"
    seaweedfs.upload(trained.checkpoint, bucket, f"run/{trained.checkpoint.name}/")
    seaweedfs.upload(trained.base, "bases")
    run, base, output = f"s3://{bucket}/run", "s3://bases", f"s3://{bucket}/out"
    options = {"base": base, "output": output, "max_shard_size": "20kB"}

    assert fsdp_convert.convert(run, **options).status == "written"
    assert fsdp_convert.convert(run, skip_existing=True, **options).status == "skipped"
    checks = fsdp_convert.verify(output, against=f"{run}/{trained.checkpoint.name}", base=base).checks
    assert {check.name: check.status for check in checks}["values"] == "passed"
    for name, data in seaweedfs.objects(bucket, "out/").items():
        (tmp_path / name).write_bytes(data)
    assert_same_model(trained, tmp_path)


def test_a_shard_large_enough_to_be_uploaded_and_copied_in_parts_arrives_whole(seaweedfs, tmp_path):
    weight = torch.arange(42_000_000, dtype=torch.int32).view(torch.float32).reshape(6000, 7000)
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    bucket = seaweedfs.new_bucket()
    fsdp_convert.convert(tmp_path / "model.safetensors", raw=True, output=f"s3://{bucket}/out")
    objects = seaweedfs.objects(bucket, "out/")
    assert objects.keys() == {"model.safetensors", "conversion.json"}
    assert load(objects["model.safetensors"])["weight"].equal(weight)
    assert not seaweedfs.client.list_multipart_uploads(Bucket=bucket).get("Uploads")
