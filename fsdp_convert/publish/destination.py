"""Whether a folder may be written, or replaced."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from fsdp_convert.errors import OutputError
from fsdp_convert.publish.record import RECORD
from fsdp_convert.publish.staging import WORK_SUFFIX
from fsdp_convert.wording import size_text

_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model.*\.(safetensors|bin)")
_TRAINING = re.compile(
    r".*\.distcp|(pytorch_model(_fsdp)?|optimizer)_\d+|checkpoint-\d+|global_step_\d+|.*_rank_?\d+\.(pt|bin)"
)
_RESUMABLE = re.compile(r"optimizer\.(pt|bin)")


def contents(folder: Path) -> list[str]:
    try:
        return [
            path.name for path in folder.iterdir() if not path.name.endswith(WORK_SUFFIX) and path.name != "lost+found"
        ]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise OutputError(f"{folder} cannot be the output folder: {error.strerror}. Choose another -o.") from error


def protect_inputs(output: Path, inputs: Iterable[tuple[str, Path | None]]) -> None:
    """`inputs` are the paths that are read, each with what it is."""
    real = Path(os.path.realpath(output))
    for what, path in inputs:
        if path is not None and path.exists():
            if any(place.is_relative_to(real) for place in (path.resolve(), path.parent.resolve() / path.name)):
                relation = "is" if path.resolve() == real else "contains"
                raise OutputError(f"The output {output} {relation} {what}, which is never replaced. Choose another -o.")
            if what == "the checkpoint" and real.is_relative_to(path.resolve()):
                raise OutputError(
                    f"The output {output} lies inside the checkpoint, which is never written to, and would be "
                    "deleted with it. Choose an -o outside it."
                )


def check_replaceable(output: Path, overwrite: bool) -> None:
    if not (names := contents(output)):
        return
    if not overwrite:
        raise OutputError(
            f"{output} already exists and is not empty. Pass --overwrite to replace it, --skip-existing to keep it "
            "if it is up to date, or choose another -o."
        )
    is_ours = RECORD in names
    is_model = bool({"config.json", "adapter_config.json"} & set(names)) and any(map(_WEIGHTS.fullmatch, names))
    precious = [name for name in names if _TRAINING.fullmatch(name) or (_RESUMABLE.fullmatch(name) and not is_ours)]
    precious += [name for name in names if name == ".git"]
    if precious or not (is_ours or is_model):
        reason = f"holds {precious[0]}, which is more than a model" if precious else "is not a model folder"
        raise OutputError(
            f"{output} {reason}, so --overwrite does not replace it. Choose another -o, or delete it yourself."
        )


def check_space(output: Path, size: int) -> None:
    existing = next(folder for folder in (output.resolve(), *output.resolve().parents) if folder.exists())
    usage = shutil.disk_usage(existing)
    if usage.total and usage.free < size:  # some network mounts report no sizes at all
        raise OutputError(
            f"{output} needs {size_text(size)}, and its disk has {size_text(usage.free)} free. "
            "Free some space, or choose another -o."
        )
