"""Make the archives for `test_real_saves.py`: `python -m tests.key_mappings.trainers PACKAGES OUTPUT [RELEASE...]`.

Each release is installed into a folder of its own under PACKAGES, without its dependencies.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.key_mappings.trainers.releases import RELEASES, save_all
from tests.training.ranks import run_on_ranks


def main(packages: str, output: str, *releases: str) -> None:
    Path(output).mkdir(parents=True, exist_ok=True)
    for name in releases or RELEASES:
        installed = Path(packages, name).absolute()
        if not installed.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", installed]
            subprocess.run([*pip, *RELEASES[name].requirements], check=True)
        with tempfile.TemporaryDirectory() as scratch:
            run_on_ranks(2, save_all, name, installed, Path(scratch), timeout=900)
            with tarfile.open(Path(output, f"{name}.tar.xz"), "w:xz") as archive:
                archive.add(scratch, ".")
        print(f"saved {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
