"""Make each case the first time that it is asked for."""

import hashlib
import os
import shutil
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from tests.training.case import Case
from tests.training.catalog import RECIPES
from tests.training.recipe import Recipe
from tests.training.stored import STORED, Stored

CACHE_VARIABLE = "FSDP_CONVERT_TEST_CACHE"


class Factory:
    """Cases go in `scratch`, or, to outlive the run, in the folder that `FSDP_CONVERT_TEST_CACHE` names."""

    def __init__(self, scratch: Path):
        cache = os.environ.get(CACHE_VARIABLE)
        self._catalog_folder = Path(cache).resolve() / _fingerprint() if cache else scratch / "catalog"
        # The fingerprint covers neither a test's own recipe nor the archives, so those are never cached.
        self._scratch = scratch

    def __call__(self, wanted: str | Recipe) -> Case:
        if isinstance(wanted, Recipe):
            return _made(wanted, self._scratch / "own")
        if wanted in STORED:
            return _made(STORED[wanted], self._scratch / "stored")
        return _made(RECIPES[wanted], self._catalog_folder)


def _made(recipe: Recipe | Stored, parent: Path) -> Case:
    folder = parent / recipe.name
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / f"{recipe.name}.lock"):
        if not (folder / "case.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            recipe.make(folder)
    return Case(folder)


def _fingerprint() -> str:
    """Changes with the recipes and with the libraries that write the checkpoints."""
    sources = [file.read_text() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    versions = [version(name) for name in ("torch", "transformers", "accelerate", "peft")]
    return hashlib.sha256("\0".join(sources + versions).encode()).hexdigest()[:12]
