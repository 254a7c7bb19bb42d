"""The reports about many steps or many tensors, as aligned text."""

import re
from collections.abc import Sequence

from fsdp_convert.messages import counted, size_text
from fsdp_convert.reports import RunStep, TensorChange

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """`right` are the columns that are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{cell:{'>' if at in right else '<'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def run_table(steps: list[RunStep]) -> list[str]:
    rows = [("step", "state", "size", "optimizer", "loss", "")]
    for step in steps:
        optimizer = size_text(step.optimizer_size) if step.optimizer_size else "-"
        loss = "-" if step.loss is None else f"{step.loss:.4g}"
        state = "complete" if step.complete else "incomplete"
        rows.append((step.name, state, size_text(step.size), optimizer, loss, "best" if step.best else ""))
    totals = (size_text(sum(step.size for step in steps)), size_text(sum(step.optimizer_size for step in steps)))
    return table([*rows, ("total", counted(len(steps), "step"), *totals, "", "")], right=(2, 3, 4))


def percent(change: float | None) -> str:
    return "n/a" if change is None else f"{100 * change:,.0f}%" if change >= 1 else f"{100 * change:.3g}%"


def kind_of(name: str) -> str:
    """A tensor's name without the numbers of its layer and expert."""
    return _NUMBER.sub("*", name)


def movers(tensors: list[TensorChange], limit: int | None) -> list[str]:
    """The largest relative changes first, then the tensors that have none because they started at zero."""
    ranked = sorted(tensors, key=lambda tensor: (tensor.relative_change or 0, tensor.max_abs != 0), reverse=True)
    rows = [
        (row.name, percent(row.relative_change), "not finite" if row.max_abs is None else f"max {row.max_abs:.3g}")
        for row in ranked[:limit]
        if row.max_abs != 0 or limit is None
    ]
    return table(rows, right=(1,))
