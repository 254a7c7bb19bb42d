"""What each verb returns, with its notes and checks. `--json` prints the same fields."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fsdp_convert.errors import VerificationError

NoteKind = Literal["note", "correction", "assumption", "warning"]

_WIDEST_MARGIN = 0.5  # of a share of the update that is worth stating


@dataclass(frozen=True)
class Note:
    """A decision worth knowing. Strict mode refuses those of kind `warning`."""

    kind: NoteKind
    text: str
    code: str = ""  # what scripts match, since the text may be reworded


@dataclass(frozen=True)
class Check:
    """A check that passed or could not run. One that fails raises `VerificationError` instead."""

    name: str
    status: Literal["passed", "not run", "not applicable"]
    detail: str


@dataclass(frozen=True)
class Fidelity:
    """How much of the fine-tune the written files keep. A figure is None where it was not measured."""

    update_kept: float | None = None  # the written change's projection on training's change, from a sample
    margin: float | None = None  # two standard errors of that
    kl: float | None = None  # of the written files' next token from the checkpoint's, in nats for each token
    top1: float | None = None  # the share of tokens at which both find the same one likeliest

    @property
    def is_telling(self) -> bool:
        """Whether the sample shows the share. A first quantisation can move weights far more than training did."""
        return self.update_kept is not None and (self.margin or 0) < _WIDEST_MARGIN


class Notes(list[Note]):
    """The notes of one output, in order and without repeats."""

    def add(self, kind: NoteKind, code: str, text: str) -> None:
        self.extend([Note(kind, text, code)])

    def has(self, code: str) -> bool:
        return any(note.code == code for note in self)

    def extend(self, notes: Iterable[Note]) -> None:
        super().extend(note for note in notes if note not in self)


def enforce_strict(notes: list[Note], checks: list[Check]) -> None:
    findings = [note.text for note in notes if note.kind == "warning"]
    findings += [f"the {check.name} check did not run: {check.detail}" for check in checks if check.status == "not run"]
    if findings:
        listed = "".join(f"\n- {finding}" for finding in findings)
        raise VerificationError(f"--strict refuses this result. Settle these, or run without --strict:{listed}")


class BaseReport:
    @property
    def failure(self) -> str | None:
        """The error that the command line prints after this report, and for which it exits with status 1."""
        return None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)  # type: ignore[call-overload, no-any-return]


@dataclass(frozen=True)
class Source:
    path: str
    name: str
    writer: str
    format: str
    world_size: int
    step: int | None
    size: int  # of the weights, in bytes
    dtype: str | None


@dataclass(frozen=True, kw_only=True)
class Report(BaseReport):
    """One output of a verb that writes."""

    status: Literal["written", "skipped", "planned", "failed"]
    output: str
    source: Source | None = None
    kind: str | None = None  # model, adapter, raw or resume
    model_class: str | None = None
    base: str | None = None
    dtype: str | None = None
    quantization: str | None = None  # fp8 or mxfp4; `dtype` is then that of the other weights
    rounded: bool = False
    rounding: str | None = None  # nearest or stochastic
    fidelity: Fidelity = Fidelity()
    size: int = 0
    files: dict[str, int] = field(default_factory=dict)  # each with its size
    unused: dict[str, str] = field(default_factory=dict)  # stored tensors that were not written, and why
    notes: list[Note] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    usage: list[str] = field(default_factory=list)  # lines of Python
    url: str | None = None
    error: str | None = None
    command: list[str] = field(default_factory=list)  # that of `watch --exec`, if the error is its failure
    sources: list[Source] = field(default_factory=list)  # of an average; `source` is the last of them
    weights: list[float] = field(default_factory=list)  # each of those sources' share

    @property
    def failure(self) -> str | None:
        if self.command:
            return f"--exec failed for {self.output}: {self.error}"
        missed = "pushed" if self.source else "written"  # only a finished output has a source
        return f"{self.output} was not {missed}: {self.error}" if self.error else None


class Progress:
    """Told what a verb is doing as it happens. The command line shows it, and Python logs only warnings."""

    def stage(self, text: str) -> None: ...

    def progress(self, done: int, total: int) -> None: ...

    def warning(self, text: str) -> None:
        """A warning that belongs to no report."""
        logging.getLogger("fsdp_convert").warning(text)

    def finished(self, report: Report) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Deletion:
    """Whether one step of a run can go, now that its output has been compared with it."""

    step: int | None
    path: str
    size: int
    loses: list[str] = field(default_factory=list)  # what the step holds and its output does not
    reason: str | None = None  # why it must be kept


@dataclass(frozen=True, kw_only=True)
class VerifyReport(BaseReport):
    output: str
    source: Source | None = None
    checks: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    fidelity: Fidelity = Fidelity()
    only_in_checkpoint: list[str] = field(default_factory=list)  # what deleting it would lose
    error: str | None = None  # only within `outputs`, since a single output that fails raises
    outputs: list["VerifyReport"] = field(default_factory=list)  # this and the rest are for a folder of outputs
    safe_to_delete: list[Deletion] = field(default_factory=list)
    keep: list[Deletion] = field(default_factory=list)
    freed: int = 0  # the bytes in `safe_to_delete`

    @property
    def failure(self) -> str | None:
        return "\n".join(output.error for output in self.outputs if output.error) or None


@dataclass(frozen=True, kw_only=True)
class RunStep:
    """One row of a run's overview."""

    step: int | None
    name: str
    path: str
    complete: bool
    size: int  # of all its files
    optimizer_size: int
    loss: float | None  # the last training loss that it records
    best: bool = False
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class InspectReport(BaseReport):
    path: str
    complete: bool
    problem: str | None = None
    source: Source | None = None
    steps: list[int] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    parameters: int = 0
    dtypes: dict[str, int] = field(default_factory=dict)  # bytes of each
    adapters: list[dict[str, Any]] = field(default_factory=list)  # name, ranks, targets, lora_alpha
    optimizer: dict[str, Any] | None = None  # size, slots, groups; or its problem
    model_class: str | None = None
    resuming: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    command: str | None = None
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)  # shape, dtype, chunks
    run: list[RunStep] = field(default_factory=list)

    @property
    def failure(self) -> str | None:
        return self.problem


@dataclass(frozen=True)
class TensorChange:
    """How one tensor differs. A figure is None where it is not finite, as for a tensor that started at zero."""

    name: str
    relative_change: float | None  # the norm of B - A over the norm of A
    max_abs: float | None


@dataclass(frozen=True, kw_only=True)
class DiffReport(BaseReport):
    first: Source
    second: Source
    identical: bool
    relative_change: float | None  # over all floating-point tensors together
    tensors: list[TensorChange]
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    reshaped: dict[str, list[list[int]]] = field(default_factory=dict)  # with both shapes; these are not compared
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class PushReport(BaseReport):
    output: str
    repo: str
    url: str
