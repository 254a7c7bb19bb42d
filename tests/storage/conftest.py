"""Servers on loopback, in place of the Hub and of S3."""

import pytest

from tests.publish.hub_server import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with running_hub(tmp_path / "home") as server:
        yield server
