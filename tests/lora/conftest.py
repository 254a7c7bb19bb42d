"""Runs that are made on demand."""

from collections.abc import Callable
from pathlib import Path

import pytest

from tests.lora.runs import Run, Scenario
from tests.lora.scenarios import LORA, OTHER_METHODS


@pytest.fixture
def start(tmp_path: Path) -> Callable[..., Run]:
    """`start(name or Scenario)` trains in `tmp_path`."""

    def make(scenario: str | Scenario = "plain", **options) -> Run:
        return Run((LORA | OTHER_METHODS)[scenario] if isinstance(scenario, str) else scenario, tmp_path, **options)

    return make
