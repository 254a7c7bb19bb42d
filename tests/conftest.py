"""Fixtures and settings for every test."""

import gc
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import hypothesis
import pytest

from tests.training.command import CommandLine

_UNTIMED = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("quick", max_examples=12, derandomize=True, database=None, **_UNTIMED)
hypothesis.settings.register_profile("long", max_examples=2000, derandomize=False, print_blob=True, **_UNTIMED)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def case(tmp_path_factory: pytest.TempPathFactory) -> Callable:
    """`case(name)` gives a `Case` from the catalog, and `case(recipe)` a test's own. Each is made once."""
    from tests.training.factory import Factory  # Seconds of imports, which a test of pure functions can do without.

    root = tmp_path_factory.getbasetemp()
    # The workers of pytest-xdist have their folders side by side, and so can share their cases.
    return Factory((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cases")


@pytest.fixture
def cli(tmp_path: Path) -> CommandLine:
    """`cli(*words)` runs `python -m fsdp_convert` in `tmp_path`."""
    return CommandLine(tmp_path)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    seen: Counter[str] = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            seen[function := item.nodeid.partition("[")[0]] += 1
            if seen[function] > sampled.args[0]:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish() -> None:
    """The imports leave millions of objects, and every full collection would visit them all again."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 50)


def pytest_unconfigure() -> None:
    gc.unfreeze()  # or Triton's bindings report the frozen objects as leaks


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
