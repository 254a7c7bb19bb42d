"""The options of each verb. Each is declared once, for Python, the command line, `--config` and `conversion.json`."""

import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from fsdp_convert.errors import UsageError
from fsdp_convert.reports import Notes, Report

StrPath = str | os.PathLike[str]
DType = Literal["auto", "keep", "bfloat16", "float16", "float32", "bf16", "fp16", "fp32"]
Rounding = Literal["auto", "nearest", "stochastic"]
LEVELS = ("tensors", "forward", "full")
SKIPPABLE_CHECKS = ("shards", "row-order", "duplicates", "zeroed-blocks", "dora-base", "continued-adapter", "settings")

_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MAX_WORLD_SIZE = 4096  # every rank's file lists every tensor, so the plan grows with the ranks
_UNITS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


@dataclass(frozen=True)
class Option:
    """One option. With no `metavar` and no `choices`, it is a switch."""

    help: str | None  # None keeps it off the command line
    metavar: str | None = None
    default: Any = None
    type: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # its spellings, if they are not simply its name
    repeats: bool = False  # it may be given several times
    is_path: bool = False  # it names an input: a file, a folder or a Hub repo
    affects: Literal["output", "checks", "nothing"] = "output"
    about: Literal["model", "adapter", None] = None  # what the checkpoint must hold for it to apply
    exclusive: str | None = None  # options with the same word here exclude each other

    def spellings(self, name: str) -> tuple[str, ...]:
        return self.flags or (f"--{name.replace('_', '-')}",)


def _declare(option: Option) -> Any:
    return field(default=option.default, metadata={"option": option})


def _option(help: str | None, metavar: str | None = None, **settings: Any) -> Any:
    return _declare(Option(help, metavar, **settings))


def _switch(help: str | None, **settings: Any) -> Any:
    return _declare(Option(help, default=False, **settings))


def declared(kind: "type[SourceOptions] | SourceOptions") -> dict[str, Option]:
    return {item.name: item.metadata["option"] for item in fields(kind)}


# Options that several verbs have, although their classes have no common parent to declare them in.
_MERGE = Option("Take the full model, with the adapter merged in.", default=False, exclusive="form")
_RAW = Option("Take the tensors under their stored names, with no base.", default=False, exclusive="form")
_THREADS = Option("Reads in flight.  [default: as the storage needs]", "N", type=int, affects="nothing")
_PROMPT = Option("Also print a short greedy continuation.", "TEXT", affects="checks")
_TEXT = Option("Run the forward checks on the start of this text.", "FILE", affects="checks")
_DTYPE = Option(
    "auto narrows float32 to the base's; keep is exact.",
    "auto|keep|bf16|fp16|fp32",
    default="auto",
    choices=("auto", "keep", *_SHORT_DTYPES.values(), *_SHORT_DTYPES),
)
_ROUNDING = Option(
    "auto is stochastic for a merge and for --quantize base.",
    default="auto",
    choices=("auto", "nearest", "stochastic"),
)


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Which model to take from a checkpoint, and what its shards cannot tell."""

    base: StrPath | None = _option("The model that training started from.", "ID|DIR", is_path=True, about="model")
    base_revision: str | None = _option("Its branch, tag or commit on the Hub.", "R", about="model")
    subfolder: str | None = _option("Its part, such as unet.  [default: the one that fits]", "NAME", about="model")
    step: int | str | Sequence[int] | None = _option(
        "Which checkpoints of a run folder.  [default: last]",
        "N[,N...]|last|best|all",
        affects="nothing",
        exclusive="steps",
    )
    select: str | int | None = _option("Which model, where there are several: ema, or 1.", "NAME")
    model_class: str | None = _option("The model's class.  [default: the one that fits]", "NAME", about="model")
    adapter_name: str | None = _option("Which adapter, where there are several.", "N", about="adapter")
    lora_alpha: float | None = _option(
        "The adapter's alpha, which shards do not store.", "A", type=float, about="adapter"
    )
    adapter_config: StrPath | None = _option(
        "The adapter_config.json of the training run.", "FILE", is_path=True, about="adapter"
    )
    names: StrPath | None = _option(
        "YAML that maps a trainer's own tensor names to the model's.", "FILE", is_path=True, about="model"
    )
    frozen_from_base: bool = _switch("Take the parameters that the checkpoint lacks from the base.", about="model")
    trust_remote_code: bool = _switch("Run the base repo's own Python files.", about="model")

    def __post_init__(self) -> None:
        taken: dict[str, str] = {}
        for name, value in self.given().items():
            option = declared(self)[name]
            if option.exclusive and (other := taken.setdefault(option.exclusive, name)) != name:
                raise UsageError(f"{self.flag(other)} and {self.flag(name)} exclude each other. Pass only one of them.")
            object.__setattr__(self, name, self._validated(name, value, option))
        self.steps()

    def _validated(self, name: str, value: Any, option: Option) -> Any:
        """The value in one spelling, so that `bf16` and `bfloat16` are the same conversion to --skip-existing."""
        if value == "":  # as a path it would mean the current folder
            raise UsageError(f"{self.flag(name)} is empty. Is a shell variable unset?")
        values = list(value) if option.repeats and not isinstance(value, str) else [value]
        for one in values:
            if option.choices and one not in option.choices:
                raise UsageError(f"{self.flag(name)} is {one!r}, and must be one of {', '.join(option.choices)}.")
        if option.type is int and value < 1:
            raise UsageError(f"{self.flag(name)} is {value}, and must be at least 1.")
        if name == "lora_alpha" and not 0 < value < math.inf:
            raise UsageError(f"--lora-alpha is {value}, and must be a positive number.")
        if option is _DTYPE:
            return _SHORT_DTYPES.get(value, value)
        return tuple(sorted(set(values))) if option.repeats else value

    @classmethod
    def flag(cls, name: str) -> str:
        """An option as the command line spells it."""
        return declared(cls)[name].spellings(name)[-1]

    def given(self, affecting: str | None = None) -> dict[str, Any]:
        """The options that are not at their defaults: all, or those that affect the `output` or the `checks`."""
        return {
            name: getattr(self, name)
            for name, option in declared(self).items()
            if getattr(self, name) != option.default and affecting in (None, option.affects)
        }

    def given_flags(self, names: tuple[str, ...]) -> str:
        """The flags of those of these options that are given, as a list for a message."""
        return ", ".join(self.flag(name) for name in self.given() if name in names)

    def paths(self) -> dict[str, StrPath]:
        """The given options that name an input."""
        return {name: value for name, value in self.given().items() if declared(self)[name].is_path}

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


ABOUT_THE_MODEL = tuple(name for name, option in declared(SourceOptions).items() if option.about == "model")
ABOUT_AN_ADAPTER = tuple(name for name, option in declared(SourceOptions).items() if option.about == "adapter")


@dataclass(frozen=True, kw_only=True)
class CheckOptions(SourceOptions):
    """Those of every verb that reads the weights and checks them."""

    threads: int | None = _declare(_THREADS)
    device: Literal["auto", "cpu", "cuda"] = _option(
        "Where verification runs the model.", default="auto", choices=("auto", "cpu", "cuda"), affects="nothing"
    )
    strict: bool = _switch("Refuse on any warning, and any check that cannot run.", affects="checks")
    skip_check: str | Sequence[str] = _option(
        "Go on although this statistical check refuses.",
        default=(),
        choices=SKIPPABLE_CHECKS,
        repeats=True,
        affects="checks",
    )


@dataclass(frozen=True, kw_only=True)
class LoadOptions(CheckOptions):
    merge: bool = _declare(_MERGE)
    dtype: DType = _declare(_DTYPE)
    rounding: Rounding = _declare(_ROUNDING)
    distributed: bool | None = _option(None)  # by default, whether torchrun started this process


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(CheckOptions):
    against: StrPath | None = _option("Compare every tensor, and the logits, with this checkpoint.", "CKPT")
    prompt: str | None = _declare(_PROMPT)
    text: StrPath | None = _declare(_TEXT)


@dataclass(frozen=True, kw_only=True)
class OutputOptions(CheckOptions):
    """Those of every verb that writes."""

    output: StrPath | None = _option(
        "Where to write. With several steps, one folder each inside it.",
        "DIR|URL",
        flags=("-o", "--output"),
        affects="nothing",
    )
    overwrite: bool = _switch("Replace an existing output, once the new one is verified.", affects="nothing")
    skip_existing: bool = _switch("Keep an output that is this checkpoint with these options.", affects="nothing")
    tokenizer: StrPath | None = _option(
        "The one to ship.  [default: the checkpoint's, else the base's]", "ID|DIR", is_path=True
    )
    dry_run: bool = _switch("Plan and print, but write nothing.", affects="nothing")
    distributed: bool = _switch(None, affects="nothing")  # every rank of a torchrun job calls, and they share the work

    @property
    def verifies_in_one_pass(self) -> bool:
        """Whether the checks read the written weights once, in order, so that they can follow the writer."""
        return False


PRIVATE = Option("For a new repo.  [default: private]", flags=("--private/--public",), affects="nothing")
BRANCH = Option("The branch to push to. Several steps each get their own.", "B", affects="nothing")


@dataclass(frozen=True, kw_only=True)
class ConvertOptions(OutputOptions):
    peft: bool = _switch(
        "Write the adapter. That is the default if there is one; with this, none is an error.",
        affects="checks",
        exclusive="form",
    )
    merge: bool = _declare(_MERGE)
    raw: bool = _declare(_RAW)
    dtype: DType = _declare(_DTYPE)
    rounding: Rounding = _declare(_ROUNDING)
    quantize: Literal["base", "fp8"] | None = _option(
        "Write the base's own quantised form, or block FP8.", choices=("base", "fp8")
    )
    split_experts: bool = _switch("Write LoRA on fused experts as plain factors for each expert.")
    max_shard_size: int | str = _option("Of each weights file.  [default: 5GB]", "SIZE", default="5GB")
    verify: Literal["tensors", "forward", "full"] | None = _option(
        "How far.  [default: forward; tensors for an adapter]", choices=LEVELS, affects="checks"
    )
    prompt: str | None = _declare(_PROMPT)
    text: StrPath | None = _declare(_TEXT)
    push_to_hub: str | None = _option("Upload the verified output.", "REPO", affects="nothing")
    private: bool | None = _declare(PRIVATE)
    branch: str | None = _declare(BRANCH)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shard_bytes()
        if (flags := self.given_flags(("prompt", "text"))) and (self.raw or self.verify == "tensors"):
            other = "--raw" if self.raw else "--verify tensors"
            raise UsageError(f"{flags}: the model must run for that, and under {other} it does not. Drop one of them.")
        excluded = ("peft", "raw", "dtype") if self.quantize == "base" else ("peft", "raw")
        if self.quantize and (flags := self.given_flags(excluded)):
            raise UsageError(f"--quantize {self.quantize} and {flags} exclude each other. Pass only one of them.")
        if self.branch and not self.push_to_hub:
            raise UsageError("--branch names a branch of the repo given by --push-to-hub. Pass that too.")

    @property
    def verifies_in_one_pass(self) -> bool:
        return self.verify != "full" and not self.prompt

    def shard_bytes(self) -> int:
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([KMGT]?)(I?)B?", str(self.max_shard_size).strip().upper())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]) if match else 0
        if size < 1:
            raise UsageError(f"--max-shard-size is {self.max_shard_size!r}, and must be a size such as 5GB or 500MiB.")
        return size


@dataclass(frozen=True, kw_only=True)
class AverageOptions(ConvertOptions):
    last: int | None = _option(
        "The last N whole steps of a run folder.", "N", type=int, affects="nothing", exclusive="steps"
    )
    weights: str | Sequence[float] | None = _option(
        "One for each checkpoint; they are normalised.  [default: equal]", "W,W..."
    )

    def __post_init__(self) -> None:
        if self.weights is not None and not isinstance(self.weights, str):
            object.__setattr__(self, "weights", tuple(self.weights))  # an array cannot be compared with the default
        super().__post_init__()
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
    idle_timeout: float | None = _option(
        "End after this long with nothing new.  [default: never]", "SECONDS", type=float, affects="nothing"
    )
    exec: str | Sequence[str] | None = _option(
        "Run this for each output, with {output} and {step} filled in. No shell reads it.", "COMMAND", affects="nothing"
    )
    on_report: Callable[[Report], object] | None = _option(None, affects="nothing")  # called as each step is done

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps() not in (None, "all"):
            raise UsageError("watch takes every step. Drop --step, or use convert for the steps that you name.")
        if self.idle_timeout is not None and not self.idle_timeout >= 0:
            raise UsageError(f"--idle-timeout is {self.idle_timeout}, and must be a number of seconds.")
        self.exec_words()

    def exec_words(self) -> list[str]:
        """Text is split by a shell's rules for quotes. A list is the words themselves."""
        try:
            words = shlex.split(self.exec) if isinstance(self.exec, str) else list(map(str, self.exec or ()))
        except ValueError as error:
            raise UsageError(f"--exec cannot be split into words: {error}. Check its quotes.") from error
        if self.exec is not None and not words:
            raise UsageError("--exec is empty. Is a shell variable unset?")
        return words

    @property
    def several_steps(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class DiffOptions(SourceOptions):
    merge: bool = _declare(_MERGE)
    raw: bool = _declare(_RAW)
    threads: int | None = _declare(_THREADS)

    def __post_init__(self) -> None:
        super().__post_init__()
        steps = self.steps_as_given()
        if steps == "all" or (isinstance(steps, tuple) and len(steps) > 2):
            raise UsageError(f"--step is {self.step!r}, and diff takes one step, or one for each side: 500,1000.")


@dataclass(frozen=True, kw_only=True)
class ResumeOptions(OutputOptions):
    target: Literal["trainer", "accelerate", "fsdp", "dcp", "verl"] | None = _option(
        "What will load it.  [default: trainer if that wrote it, else accelerate]",
        choices=("trainer", "accelerate", "fsdp", "dcp", "verl"),
        flags=("--for",),
    )
    world_size: int | None = _option("The number of ranks that verl will go on with.", "N", type=int)
    weights_only: bool = _switch("Go on without the optimizer's state.")
    raw: bool = _declare(_RAW)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.target == "verl") != (self.world_size is not None):
            raise UsageError("--for verl and --world-size need each other: only verl's files depend on the ranks.")
        if self.world_size and self.world_size > _MAX_WORLD_SIZE:
            raise UsageError(f"--world-size is {self.world_size}, and must be at most {_MAX_WORLD_SIZE}.")


def note_ignored(options: SourceOptions, names: tuple[str, ...], reason: str, notes: Notes) -> None:
    """A note and no warning, since the result is right without them."""
    if flags := options.given_flags(names):
        notes.add("note", "option-ignored", f"{flags}: no effect, since {reason}")
