"""Servers on loopback, in place of the Hub and of S3."""

import pytest

from tests.publish.hub_server import running_hub
from tests.storage.s3_server import running_s3


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running_hub(tmp_path / "home") as server:
        yield server


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running_s3(tmp_path) as server:
        yield server
