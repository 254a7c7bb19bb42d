"""Reports as a few lines of text."""

import os
import re
import sys
import textwrap
from collections.abc import Sequence
from typing import IO

from fsdp_convert.messages import counted, size_text, some
from fsdp_convert.reports import (
    BaseReport,
    Check,
    DiffReport,
    InspectReport,
    Note,
    PushReport,
    Report,
    RunStep,
    Source,
    TensorChange,
    VerifyReport,
)

Lines = list[tuple[str, str]]
_INDENT = 17  # of the text, past its label
_WIDTH = 100  # of the text beside a label
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # of a layer or an expert, in a tensor's name
# The labels of notes, in their order, by code or else by kind. Warnings go to stderr.
_LABELS = {"correction": "corrected", "assumption": "assumed", "tokenizer-source": "tokenizer", "note": "note"}
_NARROWEST = 40
_QUOTED = re.compile(r"`[^`]*`")
_FIXED_SPACE = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


def _table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """`right` are the columns that are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{cell:{'>' if at in right else '<'}{widths[at]}}" for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def _run_table(steps: list[RunStep]) -> list[str]:
    rows = [("step", "state", "size", "optimizer", "loss", "")]
    for step in steps:
        optimizer = size_text(step.optimizer_size) if step.optimizer_size else "-"
        loss = "-" if step.loss is None else f"{step.loss:.4g}"
        state = "complete" if step.complete else "incomplete"
        rows.append((step.name, state, size_text(step.size), optimizer, loss, "best" if step.best else ""))
    totals = (size_text(sum(step.size for step in steps)), size_text(sum(step.optimizer_size for step in steps)))
    return _table([*rows, ("total", counted(len(steps), "step"), *totals, "", "")], right=(2, 3, 4))


def _percent(change: float | None) -> str:
    return "n/a" if change is None else f"{100 * change:,.0f}%" if change >= 1 else f"{100 * change:.3g}%"


def _movers(tensors: list[TensorChange], limit: int | None) -> list[str]:
    """The largest relative changes first, then the tensors that have none because they started at zero."""
    ranked = sorted(tensors, key=lambda tensor: (tensor.relative_change or 0, tensor.max_abs != 0), reverse=True)
    rows = [
        (row.name, _percent(row.relative_change), "not finite" if row.max_abs is None else f"max {row.max_abs:.3g}")
        for row in ranked[:limit]
        if row.max_abs != 0 or limit is None
    ]
    return _table(rows, right=(1,))


def _source(source: Source | None) -> Lines:
    if source is None:
        return []
    facts = [f"{source.writer}, {source.format}", counted(source.world_size, "rank")]
    facts += [f"step {source.step}"] if source.step is not None else []
    return [(source.name, ", ".join([*facts, f"{size_text(source.size)} {source.dtype or ''}".strip()]))]


def _label(note: Note) -> str | None:
    return _LABELS.get(note.code) or _LABELS.get(note.kind)


def _findings(notes: list[Note], checks: list[Check]) -> Lines:
    lines = [(label, note.text) for label in _LABELS.values() for note in notes if _label(note) == label]
    passed = [check for check in checks if check.status == "passed"]
    lines += _block("verified", _packed([check.detail for check in passed if check.name != "prompt"]))
    lines += [(check.status, f"{check.name}: {check.detail}") for check in checks if check.status != "passed"]
    lines = [line for label, text in lines for line in _prose(label, text)]
    return lines + [("continuation", repr(check.detail)) for check in passed if check.name == "prompt"]


def _prose(label: str, text: str) -> Lines:
    """Sentences are wrapped on a terminal. Commands, code and tables never are."""
    return [(label, wrapped(text, sys.stdout, indent=_INDENT, starts_at=_INDENT))]


def _packed(clauses: list[str]) -> list[str]:
    lines: list[str] = []
    for clause in clauses:
        if lines and len(joined := f"{lines[-1]}; {clause}") <= _WIDTH:
            lines[-1] = joined
        else:
            lines.append(clause)
    return lines


def _block(label: str, texts: list[str]) -> Lines:
    return [("" if number else label, text) for number, text in enumerate(texts)]


def _output(report: Report) -> Lines:
    lines = [line for source in report.sources for line in _source(source)] or _source(report.source)
    lines += [("weights", ", ".join(f"{weight:.3g}" for weight in report.weights))] if report.weights else []
    pushed = [("pushed", report.url)] if report.url else []
    if report.status == "skipped":
        return [*lines, *_findings(report.notes, report.checks), ("skipped", f"{report.output} is up to date"), *pushed]
    if report.model_class:
        what = "adapter for" if report.kind == "adapter" else "model"
        lines.append((what, report.model_class + (f" from {report.base}" if report.base else "")))
    lines += _findings(report.notes, report.checks)
    is_planned = report.status == "planned"
    lines += _block("would write" if is_planned else "wrote", [_written(report), *_rounding(report)])
    lines += _details(report) if is_planned else []
    return lines + pushed + _block("continue with" if report.kind == "resume" else "load with", report.usage)


def _written(report: Report) -> str:
    form = " and ".join(filter(None, (report.quantization, report.dtype)))
    text, kept = f"{report.output}   {size_text(report.size)} {form}".rstrip(), report.fidelity
    if kept.is_telling and report.kind == "model":
        margin = f" (give or take {kept.margin:.0%})" if (kept.margin or 0) >= 0.01 else ""
        text += f", which keeps {kept.update_kept:.0%}{margin} of what training changed"
    return text


def _rounding(report: Report) -> list[str]:
    exact = "keep" if report.source and report.source.dtype == "float64" else "float32"
    advice = "" if report.quantization else f" (--dtype {exact} is exact)"
    return [f"{report.rounding} rounding{advice}"] if report.rounding else []


def _details(report: Report) -> Lines:
    """What a dry run shows beyond the summary."""
    left_out: dict[str, list[str]] = {}
    for key, reason in report.unused.items():
        left_out.setdefault(reason, []).append(key)
    files = [("", f"  {path}   {size_text(size)}") for path, size in report.files.items()]
    return files + [("left out", f"{reason}: {some(keys, 1)}") for reason, keys in left_out.items()]


def _inspection(report: InspectReport, tensors: bool) -> Lines:
    lines = _block("run", _run_table(report.run)) if report.run else []
    lines += _source(report.source) or [("path", report.path)]
    lines.append(("complete", "yes: every shard is here, at its full length" if report.complete else "no"))
    lines += [("models", f"{some(report.models, 8)} (--select chooses)")] if report.models else []
    if report.tensors:
        dtypes = ", ".join(f"{size_text(size)} {dtype}" for dtype, size in report.dtypes.items())
        lines.append(
            ("weights", f"{counted(len(report.tensors), 'tensor')}, {counted(report.parameters, 'value')}: {dtypes}")
        )
    for adapter in report.adapters:
        alpha = adapter["lora_alpha"] or "not stored"
        lines.append(
            (
                "adapter",
                f"{adapter['name']}: r {some(adapter['ranks'])}, alpha {alpha}, on {some(adapter['targets'], 10)}",
            )
        )
    if optimizer := report.optimizer:
        groups = [
            ", ".join(f"{key} {value:g}" for key, value in group.items()) for group in optimizer.get("groups", [])
        ]
        first = optimizer.get("problem") or f"{size_text(optimizer['size'])}: {some(optimizer['slots'], 8)}"
        lines += _block("optimizer", [first, *(f"group {number}: {group}" for number, group in enumerate(groups))])
    lines += [("model", report.model_class)] if report.model_class else []
    lines += _findings(report.notes, []) + _block("resuming", report.resuming)
    listed = report.tensors.items() if tensors else ()
    lines += _block(
        "tensors", [f"{name}  {t['shape']} {t['dtype']}, {counted(t['chunks'], 'chunk')}" for name, t in listed]
    )
    return lines + _block("convert with", [report.command] if report.command else [])


def _difference(report: DiffReport, tensors: bool) -> Lines:
    lines = [("A", report.first.path), *_source(report.first), ("B", report.second.path), *_source(report.second)]
    still = [tensor.name for tensor in report.tensors if tensor.max_abs == 0]
    count, moved = len(report.tensors), len(report.tensors) - len(still)
    if report.identical:
        lines.append(("identical", f"yes: all {counted(count, 'tensor')} are equal"))
    else:
        lines.append(("identical", f"no: {moved:,} of the {counted(count, 'tensor')} that both have differ"))
    if moved:
        lines.append(("total change", f"{_percent(report.relative_change)} of A's norm"))
        lines += _block("largest", _movers(report.tensors, 5))
    if moved and still:
        lines += _prose("did not move", f"{counted(len(still), 'tensor')}: {_kinds(still)}")
    for label, names in (("only in A", report.only_in_first), ("only in B", report.only_in_second)):
        lines += _prose(label, f"{counted(len(names), 'tensor')}: {_kinds(names)}") if names else []
    shapes = [f"{name} {old} -> {new}" for name, (old, new) in report.reshaped.items()]
    lines += _prose("not compared", f"other shapes: {some(shapes)}") if shapes else []
    return lines + _findings(report.notes, []) + _block("tensors", _movers(report.tensors, None) if tensors else [])


def _kinds(names: list[str]) -> str:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_NUMBER.sub("*", name), []).append(name)
    return some((f"{kind} ({len(group)})" if group[1:] else group[0] for kind, group in groups.items()), 6)


def _verification(report: VerifyReport) -> Lines:
    lines = [("output", report.output), *_source(report.source), *_findings(report.notes, report.checks)]
    if report.source:
        lost = "; ".join(report.only_in_checkpoint) or "nothing of the model"
        lines += _prose("before deleting", f"deleting {report.source.name} would lose {lost}")
    for output in report.outputs:
        passed = ", ".join(check.name for check in output.checks if check.status == "passed")
        lines.append(("FAILED", output.output) if output.error else ("passed", f"{output.output}: {passed}"))
        lines += _findings([], [check for check in output.checks if check.status == "not run"])
        for note in (note for note in output.notes if note.kind in ("assumption", "warning")):
            lines += _prose("", f"{note.kind}: {note.text}")
    lines += _block("keep", [f"{step.path}: {step.reason}" for step in report.keep])
    if report.keep or report.safe_to_delete:
        rows = [
            (step.path, size_text(step.size), f"loses {'; '.join(step.loses) or 'nothing of the model'}")
            for step in report.safe_to_delete
        ]
        lines += _block("safe to delete", _table(rows, right=(1,)) or ["none"])
        lines.append(("would free", size_text(report.freed)))
    return lines


def summary(report: BaseReport, tensors: bool = False) -> str:
    """`tensors` lists every tensor of an inspection or a difference."""
    lines: Lines = []
    if isinstance(report, Report):
        lines = [] if report.status == "failed" else _output(report)
    elif isinstance(report, InspectReport):
        lines = _inspection(report, tensors)
    elif isinstance(report, DiffReport):
        lines = _difference(report, tensors)
    elif isinstance(report, VerifyReport):
        lines = _verification(report)
    elif isinstance(report, PushReport):
        lines = [("pushed", f"{report.output} to {report.url}")]
    return _text(lines)


def step_summary(report: Report) -> str:
    """One line for a step that `watch` has converted, after its notes."""
    if report.source is None or report.status == "failed":
        return ""
    if report.status == "skipped":
        outcome = f"{report.output} is up to date"
    else:
        verb = "would write" if report.status == "planned" else "wrote"
        outcome = f"{verb} {_written(report)}"
    outcome += f"; pushed to {report.url}" if report.url else ""
    outcome += "".join(f"; {check.name} check not run" for check in report.checks if check.status == "not run")
    return _text([*_findings(report.notes, []), (report.source.name, outcome)])


def _text(lines: Lines) -> str:
    return "\n".join(f"{label:<{_INDENT - 2}}  {text}" for label, text in lines)


def wrapped(text: str, stream: IO[str] | None, *, indent: int = 0, starts_at: int = 0) -> str:
    """Fit prose to the terminal, with further lines indented. For a file or a pipe, lines stay whole for grep.

    `starts_at` is the column in which the text will begin.
    """
    if stream is None or not stream.isatty():
        return text
    width = max(os.get_terminal_size(stream.fileno()).columns or 80, _NARROWEST)
    wrapper = textwrap.TextWrapper(width, " " * starts_at, " " * indent, break_long_words=False, break_on_hyphens=False)
    lines = (_QUOTED.sub(lambda match: match[0].replace(" ", _FIXED_SPACE), line) for line in text.split("\n"))
    return "\n".join(wrapper.fill(line)[starts_at:] for line in lines).replace(_FIXED_SPACE, " ")
