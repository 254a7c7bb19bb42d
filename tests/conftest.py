"""Fixtures and settings for every test."""

import gc
import os
from collections.abc import Callable
from pathlib import Path

import hypothesis
import pytest

from tests.training.command import CommandLine

_UNTIMED = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("quick", max_examples=12, derandomize=True, database=None, **_UNTIMED)
hypothesis.settings.register_profile("long", max_examples=2000, derandomize=False, print_blob=True, **_UNTIMED)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Suites that `make test-slow` runs, by the start of their tests' ids. They start many processes or train many models.
_SLOW = (
    "tests/launch/test_scripts.py",
    "tests/lora/test_properties.py",
    "tests/lora/test_sources.py::test_load_model_gives",
    "tests/namings/test_real_saves.py",
    "tests/publish/test_faults.py",
    "tests/ranks/test_node_local.py",
    "tests/ranks/test_watching.py",
    "tests/resume/test_continuing.py",
    "tests/skeleton/test_conversions.py",
    "tests/training/test_factory.py",
    "tests/versions/",
)
# Of these, `make test` runs every third test, and `make test-slow` the others.
_SAMPLED = (
    "tests/libraries/test_diffusers.py",
    "tests/lora/test_scenarios.py",
    "tests/publish/test_staging.py",
    "tests/ranks/test_same_bytes.py",
    "tests/resume/test_optimizers.py",
    "tests/storage/test_object_storage.py",
)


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    sampled = [item for item in items if item.nodeid.startswith(_SAMPLED)]
    del sampled[::3]
    for item in sampled + [item for item in items if item.nodeid.startswith(_SLOW)]:
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish() -> None:
    """The imports leave millions of objects, and every full collection would visit them all again."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 50)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
