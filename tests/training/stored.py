"""Cases that other library versions and other trainers wrote, kept as archives in `tests/fixtures`."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Stored:
    """Stands where a `Recipe` does, and unpacks where that trains."""

    description: Path

    @property
    def name(self) -> str:
        return self.description.stem

    @property
    def kind(self) -> str:
        facts = json.loads(self.description.read_text())
        if facts["expect"] == "refuse":
            return "broken"
        return "adapter" if facts["lora"] else "model"

    def make(self, folder: Path) -> None:
        with tarfile.open(self.description.with_suffix(".tar.xz")) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Early 3.10 and 3.11 have no filters.
            archive.extractall(folder)
        shutil.copyfile(self.description, folder / "case.json")


STORED = {file.stem: Stored(file) for file in sorted((Path(__file__).parents[1] / "fixtures").glob("*.json"))}
