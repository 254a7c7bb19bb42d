"""What each verb returns, with its notes and checks. `--json` prints the same fields."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from fsdp_convert.errors import VerificationError

NoteKind = Literal["note", "correction", "assumption", "warning"]


@dataclass(frozen=True)
class Note:
    """A decision worth knowing. Strict mode refuses those of kind `warning`."""

    kind: NoteKind
    text: str


@dataclass(frozen=True)
class Check:
    """A check that passed or could not run. One that fails raises `VerificationError` instead."""

    name: str
    status: Literal["passed", "not run"]
    detail: str


class Notes(list[Note]):
    """The notes of one output, in order and without repeats."""

    def add(self, kind: NoteKind, text: str) -> None:
        if (note := Note(kind, text)) not in self:
            self.append(note)


def enforce_strict(notes: list[Note], checks: list[Check]) -> None:
    doubts = [note.text for note in notes if note.kind == "warning"]
    doubts += [f"the {check.name} check did not run: {check.detail}" for check in checks if check.status == "not run"]
    if doubts:
        listed = "".join(f"\n- {doubt}" for doubt in doubts)
        raise VerificationError(f"--strict refuses this result. Settle these, or run without --strict:{listed}")


class _Fields:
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
class Report(_Fields):
    """One output of `convert` or `prepare_resume`."""

    status: Literal["written", "skipped", "planned", "failed"]
    output: str
    source: Source | None = None
    kind: str | None = None  # model, adapter, raw or resume
    model_class: str | None = None
    base: str | None = None
    dtype: str | None = None
    rounded: bool = False
    size: int = 0
    files: dict[str, int] = field(default_factory=dict)  # each with its size
    unused: dict[str, str] = field(default_factory=dict)  # stored tensors that were not written, and why
    notes: list[Note] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    usage: list[str] = field(default_factory=list)  # lines of Python
    url: str | None = None
    error: str | None = None


class Progress:
    """Told what a verb is doing as it happens. This one ignores it, and the command line's shows it."""

    def stage(self, text: str) -> None: ...

    def progress(self, done: int, total: int) -> None: ...

    def finished(self, report: Report) -> None: ...


@dataclass(frozen=True, kw_only=True)
class VerifyReport(_Fields):
    output: str
    source: Source | None = None
    checks: list[Check] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    only_in_checkpoint: list[str] = field(default_factory=list)  # what deleting it would lose


@dataclass(frozen=True, kw_only=True)
class InspectReport(_Fields):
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


@dataclass(frozen=True, kw_only=True)
class PushReport(_Fields):
    output: str
    repo: str
    url: str
