"""Serve a folder from moto on loopback: `python -m benchmarks.s3_server FOLDER BUCKET MILLISECONDS...`.

It opens one port for each latency, prints their URLs on one line, and ends when its input closes.
"""

import logging
import sys
import threading
import time
from functools import cache
from pathlib import Path

import boto3
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.s3.models import FakeKey
from werkzeug.serving import make_server


def serve(application, latency: float) -> str:
    def delayed(environ, start_response):
        time.sleep(latency)
        return application(environ, start_response)

    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def main(folder: Path, bucket: str, latencies: list[str]) -> None:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = DomainDispatcherApplication(create_backend_app)
    urls = [serve(application, int(milliseconds) / 1000) for milliseconds in latencies]
    client = boto3.client("s3", endpoint_url=urls[0])
    client.create_bucket(Bucket=bucket)
    for path in folder.rglob("*"):
        if path.is_file():
            client.put_object(Bucket=bucket, Key=path.relative_to(folder.parent).as_posix(), Body=path.read_bytes())
    # moto rereads a whole object for each ranged GET, which would cost more than the latency under test.
    FakeKey.value = property(cache(FakeKey.value.fget))
    print(*urls, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
