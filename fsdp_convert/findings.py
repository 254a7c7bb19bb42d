"""What the stages tell the user along the way: notes on their decisions, and the results of checks."""

from dataclasses import dataclass
from typing import Literal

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
