"""Make the archives that the tests read: `python -m tests.key_mappings.trainers PACKAGES OUTPUT [RELEASE...]`.

Each release is installed into a folder of its own under PACKAGES, without its dependencies.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.key_mappings.trainers import megatron_lm
from tests.key_mappings.trainers.releases import RELEASES, save_all
from tests.training.ranks import run_on_ranks


def main(packages: str, output: str, *releases: str) -> None:
    Path(output).mkdir(parents=True, exist_ok=True)
    for name in releases or [*RELEASES, *megatron_lm.RELEASES]:
        requirements = RELEASES[name].requirements if name in RELEASES else megatron_lm.requirements(name)
        installed = Path(packages, name).absolute()
        if not installed.exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", installed]
            subprocess.run([*pip, *requirements], check=True)
        with tempfile.TemporaryDirectory() as scratch:
            if name in RELEASES:
                run_on_ranks(2, save_all, name, installed, Path(scratch), timeout=900)
            for case in megatron_lm.RELEASES.get(name, ()):
                run_on_ranks(2, megatron_lm.save_run, case, installed, Path(scratch, case))
            with tarfile.open(Path(output, f"{name}.tar.xz"), "w:xz") as archive:
                archive.add(scratch, ".")
        print(f"saved {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
