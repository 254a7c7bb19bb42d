"""The reports about many steps or many tensors, as aligned text."""

import math
import re
from collections.abc import Sequence

from fsdp_convert.messages import counted, size_text
from fsdp_convert.reports import RunStep, TensorChange

_LAYER = re.compile(r"(?<![^.])\d+(?=\.)")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_SHADES = "123456789"
_MOST_COLUMNS = 48
_MOST_ROWS = 32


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


def picture(tensors: list[TensorChange]) -> list[str]:
    """A row for each kind of tensor and a column for each layer, shaded by the largest relative change in the cell."""
    layers = {tensor.name: int(found[0]) if (found := _LAYER.search(tensor.name)) else None for tensor in tensors}
    span = math.ceil((max((layer or 0 for layer in layers.values()), default=0) + 1) / _MOST_COLUMNS)
    kinds: dict[str, dict[int, list[TensorChange]]] = {}
    for tensor in tensors:
        kinds.setdefault(kind_of(tensor.name), {}).setdefault((layers[tensor.name] or 0) // span, []).append(tensor)
    largest = {kind: max(_largest(cell) for cell in cells.values()) for kind, cells in kinds.items()}
    shown = set(sorted(kinds, key=lambda kind: -largest[kind])[:_MOST_ROWS])
    rows = []
    for kind, cells in kinds.items():
        if kind in shown:
            shades = "".join(_shade(cells.get(column, []), largest[kind]) for column in range(max(cells) + 1))
            rows.append((kind, f"up to {percent(largest[kind])}" if largest[kind] else "", shades))
    each = "a layer" if span == 1 else f"{span} layers"
    legend = f"one column is {each}: 1-9 in ninths of the row's largest, . unchanged, + changed from zero or not finite"
    more = [f"and {counted(len(kinds) - len(shown), 'kind')} that moved less"] if len(kinds) > len(shown) else []
    return [*table(rows), *more, legend]


def _largest(cell: list[TensorChange]) -> float:
    return max(tensor.relative_change or 0 for tensor in cell)


def _shade(cell: list[TensorChange], top: float) -> str:
    if not cell:
        return " "
    if any(tensor.relative_change is None for tensor in cell):
        return "+"
    return _SHADES[math.ceil(len(_SHADES) * (change / top)) - 1] if (change := _largest(cell)) else "."
