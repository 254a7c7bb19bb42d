"""The folder that holds a run's inputs, each generated on first use, and the current output."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import ENVIRONMENT, ROOT


class Workspace:
    def __init__(self, parent: Path, shape: str, shrink: int):
        self.shape = shape
        self.shrink = shrink  # divides the experts and ranks of the tiny shapes
        self.folder = parent.resolve() / "fsdp-convert-bench"  # a folder of its own, since it gets deleted
        self.output = self.folder / "output"
        self.folder.mkdir(parents=True, exist_ok=True)

    def input(self, kind: str, shape: str | None = None, ranks: int = 8, made_from: Sequence[Path] = ()) -> Path:
        """The path of an input of one of `benchmarks.inputs.KINDS`."""
        shape = shape or self.shape
        home = self.folder / f"{kind}-{shape}-{ranks}"
        name = "model" if kind in ("base", "config") else "checkpoint-1"
        if not home.exists():
            print(f"generating {home.name}", file=sys.stderr)
            partial = self.folder / "partial"
            shutil.rmtree(partial, ignore_errors=True)
            command = [sys.executable, "-m", "benchmarks.inputs", kind, shape, str(ranks), partial / name, *made_from]
            subprocess.run(command, check=True, cwd=ROOT, env=ENVIRONMENT, stdout=sys.stderr)
            partial.rename(home)
        return home / name

    def packages(self, *requirements: str) -> Path:
        """A folder with a rival's packages, which are installed on first use and without their dependencies."""
        if not (home := self.folder / requirements[0]).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", home]
            subprocess.run([*pip, *requirements], check=True)
        return home

    def delete(self) -> None:
        shutil.rmtree(self.folder)
