"""The options of each verb, validated once. Python and the command line share them."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fsdp_convert.errors import UsageError

StrPath = str | os.PathLike[str]
DTYPES = ("auto", "keep", "bfloat16", "float16", "float32")
DEVICES = ("auto", "cpu", "cuda")
LEVELS = ("tensors", "forward", "full")
TARGETS = ("trainer", "accelerate", "fsdp")
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def _one_of(flag: str, value: Any, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{flag} is {value!r}, and must be one of {', '.join(choices)}.")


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
        if self.step is None or self.step in ("last", "best", "all"):
            return None if self.step is None else str(self.step)
        words = str(self.step).split(",") if isinstance(self.step, int | str) else list(map(str, self.step))
        if not words or not all(word.strip().isdecimal() for word in words):
            raise UsageError(f"--step is {self.step!r}, and must be last, best, all, or numbers such as 500,1000.")
        return tuple(sorted({int(word) for word in words}))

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
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"--threads is {self.threads}, and must be at least 1.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(RunOptions):
    merge: bool = False
    dtype: Literal["auto", "keep", "bfloat16", "float16", "float32"] = "auto"
    distributed: bool | None = None  # by default, whether torchrun started this process

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("--dtype", self.dtype, DTYPES)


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
    dtype: Literal["auto", "keep", "bfloat16", "float16", "float32"] = "auto"
    max_shard_size: int | str = "5GB"
    verify: Literal["tensors", "forward", "full"] | None = None
    prompt: str | None = None
    push_to_hub: str | None = None
    private: bool | None = None
    branch: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("--dtype", self.dtype, DTYPES)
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
class ResumeOptions(OutputOptions):
    target: Literal["trainer", "accelerate", "fsdp"] | None = None
    weights_only: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("--for", self.target, TARGETS)
