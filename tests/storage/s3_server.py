"""moto's S3 on loopback, with a log of its requests and a hook for faults."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import boto3
import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from fsdp_convert.storage.remote import forget_clients


class S3:
    """`before(method, path)` is called ahead of each request, which is denied if it returns true."""

    def __init__(self):
        self.downloads: list[tuple[str, str | None]] = []  # the key and range of each
        self.before: Callable[[str, str], object] = lambda method, path: None
        self.denies_part_copies = False
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, request, respond):
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        if method == "GET" and not request["QUERY_STRING"]:
            self.downloads.append((path, request.get("HTTP_RANGE")))
        copies_part = "HTTP_X_AMZ_COPY_SOURCE" in request and "partNumber" in request["QUERY_STRING"]
        if self.before(method, path) or (copies_part and self.denies_part_copies):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Injected fault</Message></Error>"]
        return self._moto(request, respond)

    @cached_property
    def client(self):
        return boto3.Session().client("s3")

    def new_bucket(self) -> str:
        """moto's buckets last as long as the process."""
        self.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
        return name

    def upload(self, folder: Path, bucket: str, prefix: str = "") -> None:
        self.client.create_bucket(Bucket=bucket)
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.put_object(Bucket=bucket, Key=f"{prefix}{path.relative_to(folder)}", Body=path.read_bytes())

    def objects(self, bucket: str, prefix: str = "") -> dict[str, bytes]:
        found = self.client.list_objects_v2(Bucket=bucket, Prefix=prefix).get("Contents", [])
        keys = [entry["Key"] for entry in found]
        return {key.removeprefix(prefix): self.client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}


@contextmanager
def clients_pointed_at(port: int, home: Path) -> Iterator[None]:
    """Point the S3 clients of this process and its children at a port on loopback, and nowhere else."""
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(home / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / "absent"),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        forget_clients()
        yield


@contextmanager
def running_s3(home: Path) -> Iterator[S3]:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, service := S3(), threaded=True)
    with clients_pointed_at(server.server_port, home):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield service
        finally:
            server.shutdown()
