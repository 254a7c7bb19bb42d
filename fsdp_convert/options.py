"""The options of each verb, validated once. Python and the command line share them."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fsdp_convert.errors import UsageError
from fsdp_convert.reports import Report

StrPath = str | os.PathLike[str]
DType = Literal["auto", "keep", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32"]
DTYPES = ("auto", "keep", "bfloat16", "float16", "float32")
SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
DEVICES = ("auto", "cpu", "cuda")
LEVELS = ("tensors", "forward", "full")
TARGETS = ("trainer", "accelerate", "fsdp")
ABOUT_AN_ADAPTER = ("lora_alpha", "adapter_config", "adapter_name")
ABOUT_THE_MODEL = (
    "base",
    "base_revision",
    "subfolder",
    "model_class",
    "names",
    "frozen_from_base",
    "trust_remote_code",
)
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def _one_of(flag: str, value: Any, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{flag} is {value!r}, and must be one of {', '.join(choices)}.")


def _check_threads(threads: int | None) -> None:
    if threads is not None and threads < 1:
        raise UsageError(f"--threads is {threads}, and must be at least 1.")


def _settle_dtype(options: "LoadOptions | ConvertOptions") -> None:
    """Keep the long name, so that `bf16` and `bfloat16` are the same conversion to `--skip-existing`."""
    object.__setattr__(options, "dtype", SHORT_DTYPES.get(options.dtype, options.dtype))
    _one_of("--dtype", options.dtype, DTYPES)


def _exclusive(**given: Any) -> None:
    flags = [f"--{name.replace('_', '-')}" for name, value in given.items() if value]
    if len(flags) > 1:
        raise UsageError(f"{' and '.join(flags)} exclude each other. Pass only one of them.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Which model to take from a checkpoint, and what its shards cannot tell."""

    base: StrPath | None = None
    base_revision: str | None = None
    step: int | str | Sequence[int] | None = None
    select: str | int | None = None
    model_class: str | None = None
    adapter_name: str | None = None
    lora_alpha: float | None = None
    adapter_config: StrPath | None = None
    trust_remote_code: bool = False
    subfolder: str | None = None
    names: StrPath | None = None
    frozen_from_base: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value == "":  # as a path it would mean the current folder
                raise UsageError(f"--{name.replace('_', '-')} is empty. Is a shell variable unset?")
        self.steps()
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise UsageError(f"--lora-alpha is {self.lora_alpha}, and must be a positive number.")

    def steps(self) -> str | tuple[int, ...] | None:
        """`last`, `best`, `all`, or the step numbers in ascending order."""
        steps = self.steps_as_given()
        return tuple(sorted(set(steps))) if isinstance(steps, tuple) else steps

    def steps_as_given(self) -> str | tuple[int, ...] | None:
        if self.step is None:
            return None
        if self.step in ("last", "latest", "best", "all"):
            return "last" if self.step == "latest" else str(self.step)
        words = str(self.step).split(",") if isinstance(self.step, int | str) else list(map(str, self.step))
        if not words or not all(word.strip().isdecimal() for word in words):
            raise UsageError(f"--step is {self.step!r}, and must be last, best, all, or numbers such as 500,1000.")
        return tuple(map(int, words))

    @property
    def several_steps(self) -> bool:
        steps = self.steps()
        return steps == "all" or (isinstance(steps, tuple) and len(steps) > 1)


@dataclass(frozen=True, kw_only=True)
class RunOptions(SourceOptions):
    threads: int | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    strict: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("--device", self.device, DEVICES)
        _check_threads(self.threads)


@dataclass(frozen=True, kw_only=True)
class LoadOptions(RunOptions):
    merge: bool = False
    dtype: DType = "auto"
    distributed: bool | None = None  # by default, whether torchrun started this process

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle_dtype(self)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(RunOptions):
    against: StrPath | None = None
    prompt: str | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions(RunOptions):
    output: StrPath | None = None
    overwrite: bool = False
    skip_existing: bool = False
    tokenizer: StrPath | None = None
    dry_run: bool = False
    distributed: bool = False  # every rank of a torchrun job makes the call, and they share the work


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(OutputOptions):
    peft: bool = False
    merge: bool = False
    raw: bool = False
    dtype: DType = "auto"
    max_shard_size: int | str = "5GB"
    verify: Literal["tensors", "forward", "full"] | None = None
    prompt: str | None = None
    push_to_hub: str | None = None
    private: bool | None = None
    branch: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle_dtype(self)
        _one_of("--verify", self.verify, LEVELS)
        _exclusive(peft=self.peft, merge=self.merge, raw=self.raw)
        _exclusive(prompt=self.prompt, raw=self.raw)
        self.shard_bytes()
        if self.prompt and self.verify == "tensors":
            raise UsageError("--prompt runs the model, which --verify tensors does not. Drop one of them.")
        if self.branch and not self.push_to_hub:
            raise UsageError("--branch names a branch of the repo given by --push-to-hub. Pass that too.")

    def shard_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGT]?)(I?)B?", str(self.max_shard_size).strip().upper())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]) if match else 0
        if size < 1:
            raise UsageError(f"--max-shard-size is {self.max_shard_size!r}, and must be a size such as 5GB or 500MiB.")
        return size


@dataclass(frozen=True, kw_only=True)
class AverageOptions(ConvertOptions):
    last: int | None = None
    weights: str | Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _exclusive(step=self.step is not None, last=self.last is not None)
        if self.last is not None and self.last < 1:
            raise UsageError(f"--last is {self.last}, and must be at least 1.")
        self.given_weights()

    @property
    def several_steps(self) -> bool:
        """False, since any number of steps give one output."""
        return False

    def given_weights(self) -> list[float] | None:
        if self.weights is None:
            return None
        words: Sequence[str | float] = self.weights.split(",") if isinstance(self.weights, str) else self.weights
        try:
            weights = [float(word) for word in words]
        except (TypeError, ValueError):
            weights = []
        if not 0 < sum(weights) < math.inf or min(weights) < 0:
            raise UsageError(
                f"--weights is {self.weights!r}, and must be numbers such as 1,3: none negative, and not all zero."
            )
        return weights


@dataclass(frozen=True, kw_only=True)
class WatchOptions(ConvertOptions):
    idle_timeout: float | None = None  # in seconds; None waits for ever
    on_report: Callable[[Report], object] | None = None  # called as each step is done

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps() not in (None, "all"):
            raise UsageError("watch takes every step. Drop --step, or use convert for the steps that you name.")
        if self.idle_timeout is not None and not self.idle_timeout >= 0:
            raise UsageError(f"--idle-timeout is {self.idle_timeout}, and must be a number of seconds.")

    @property
    def several_steps(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class DiffOptions(SourceOptions):
    merge: bool = False
    raw: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _exclusive(merge=self.merge, raw=self.raw)
        _check_threads(self.threads)
        steps = self.steps_as_given()
        if steps == "all" or (isinstance(steps, tuple) and len(steps) > 2):
            raise UsageError(f"--step is {self.step!r}, and diff takes one step, or one for each side: 500,1000.")


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(OutputOptions):
    target: Literal["trainer", "accelerate", "fsdp"] | None = None
    weights_only: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("--for", self.target, TARGETS)
