"""How far training had come, as the name of a checkpoint tells it: a step, an epoch, a date, or several of these."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from fsdp_convert.checkpoint.file_names import is_scratch
from fsdp_convert.checkpoint.trainers import TRAINERS

_DATE = re.compile(
    r"(?<!\d)(?:(?P<year>20\d\d)(?P<gap>[-_.]?)(?P<month>0[1-9]|1[0-2])(?P=gap)(?P<day>[0-3]\d)"
    r"|(?P<first>[0-3]?\d)[-_.](?P<second>[0-3]?\d)[-_.](?P<last_year>20\d\d))"
    r"(?:[-_T ]+(?P<clock>[0-2]\d[-_:.h]?[0-5]\d(?:[-_:.m]?[0-5]\d(?:\.\d+)?)?))?(?!\d)"
)
_STEP = re.compile(r"(?:steps?|checkpoint|ckpt|(?<![a-z])(?:iter|ba))[-_=]?(\d+(?:\.\d+(?=k))?)(k\b)?(?![\dbm])")
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d+(?:\.\d+)?)")
# Runs and models have dates and epochs in their names too, so these count only at the start of a name.
_WORDS = r"(?:(?:checkpoint|ckpt|model|snapshot|state|save)[-_]?)*"
_BEGINS = re.compile(rf"{_WORDS}(?:{_EPOCH.pattern}|@)")


class Progress(NamedTuple):
    step: int | None = None
    epoch: float | None = None
    # The date as (year, month, day, time of day). A date that ends in its year has two readings.
    dates: tuple[tuple[int, int, int, str], ...] = ()

    @property
    def number(self) -> int | None:
        """What --step calls it."""
        is_whole_epoch = self.step is None and self.epoch is not None and self.epoch.is_integer()
        return int(self.epoch or 0) if is_whole_epoch else self.step

    @property
    def unit(self) -> int:
        """2 for steps, 1 for epochs and 0 for dates. Names in different units cannot be compared."""
        return 2 if self.step is not None else int(self.epoch is not None)


def _readings(date: re.Match[str]) -> tuple[tuple[int, int, int, str], ...]:
    clock = re.sub(r"\D", "", date["clock"] or "")
    if date["year"]:
        return ((int(date["year"]), int(date["month"]), int(date["day"]), clock),)
    year, first, second = int(date["last_year"]), int(date["first"]), int(date["second"])
    return tuple((year, month, day, clock) for month, day in ((first, second), (second, first)) if month <= 12)


@lru_cache(maxsize=1 << 14)  # opening each of a run's steps looks at the names of all the others
def progress_of(name: str) -> Progress | None:
    """None if the name is not that of one of a run's checkpoints."""
    if name.startswith(".") or is_scratch(name):
        return None
    for trainer in TRAINERS:
        if (match := re.fullmatch(trainer.step_name, name)) and (fields := match.groupdict()):
            step, epoch = fields.get("step"), fields.get("epoch")
            return Progress(int(step) if step else None, float(epoch) if epoch else None)
    if name.isdecimal():
        return Progress(int(name))
    date = _DATE.search(name)
    rest = _DATE.sub("@", name).lower()  # so that a year is not taken for a step
    steps, epochs = _STEP.findall(rest), _EPOCH.findall(rest)
    if not steps and not _BEGINS.match(rest):
        return None
    step = int(Decimal(steps[-1][0]) * (1000 if steps[-1][1] else 1)) if steps else None
    return Progress(step, float(epochs[-1]) if epochs else None, _readings(date) if date else ())


def step_number(name: str) -> int | None:
    return progress.number if (progress := progress_of(name)) else None
