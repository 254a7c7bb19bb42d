"""Building models on trial: quietly, within limits, and with failures that name the config."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsdp_convert.errors import ConversionError, ModelError
from fsdp_convert.messages import cause

_LOGGERS = ("transformers", "diffusers")
# Each of these makes Python objects even on the meta device. The largest real models stay under a tenth.
_LIMITS = {
    re.compile(r"(\w+_)?(layers?|depths?|blocks)(_per_block)?"): 4096,
    re.compile(r"(num|n)_(\w+_)?experts"): 16384,
    re.compile(r"_?num_labels"): 1 << 24,
}


@contextmanager
def quietly() -> Iterator[None]:
    """What a library logs about a model that is built on trial would only mislead."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS) if logger.handlers}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def building(class_name: str, origin: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except ConversionError:
        raise
    except Exception as error:
        raise ModelError(
            f"{class_name or 'The model'} cannot be built from the config of {origin} ({cause(error)}). "
            "Check --base and --model-class."
        ) from error


def check_limits(config: dict[str, Any], origin: str) -> None:
    """Refuse a config whose model would take minutes to build."""
    for key, value in config.items():
        if isinstance(value, dict):
            check_limits(value, origin)
            continue
        counts = [count for count in (value if isinstance(value, list) else [value]) if type(count) is int]
        for pattern, limit in _LIMITS.items() if counts else ():
            if max(counts) > limit and pattern.fullmatch(str(key)):
                raise ModelError(
                    f"The config of {origin} has {key} {max(counts):,}, and the limit is {limit:,}. "
                    "Correct the config, or pass another --base."
                )
