"""Reports as a few lines of text."""

from fsdp_convert.messages import counted, size_text, some
from fsdp_convert.reports import BaseReport, Check, InspectReport, Note, PushReport, Report, Source, VerifyReport

Lines = list[tuple[str, str]]
_WIDTH = 100  # of the text beside a label
_LABELS = {"correction": "corrected", "assumption": "assumed", "note": "note"}


def _source(source: Source | None) -> Lines:
    if source is None:
        return []
    facts = [f"{source.writer}, {source.format}", counted(source.world_size, "rank")]
    facts += [f"step {source.step}"] if source.step is not None else []
    return [(source.name, ", ".join([*facts, f"{size_text(source.size)} {source.dtype or ''}".strip()]))]


def _findings(notes: list[Note], checks: list[Check]) -> Lines:
    lines = [(label, note.text) for kind, label in _LABELS.items() for note in notes if note.kind == kind]
    passed = [check for check in checks if check.status == "passed"]
    lines += _block("verified", _packed([check.detail for check in passed if check.name != "prompt"]))
    lines += [("not run", f"{check.name}: {check.detail}") for check in checks if check.status == "not run"]
    return lines + [("continuation", repr(check.detail)) for check in passed if check.name == "prompt"]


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
    lines = _source(report.source)
    pushed = [("pushed", report.url)] if report.url else []
    if report.status == "skipped":
        return [*lines, ("skipped", f"{report.output} is up to date"), *pushed]
    if report.model_class:
        what = "adapter for" if report.kind == "adapter" else "model"
        lines.append((what, report.model_class + (f" from {report.base}" if report.base else "")))
    lines += _findings(report.notes, report.checks)
    written = f"{report.output}   {size_text(report.size)} {report.dtype or ''}".rstrip()
    if report.rounded:
        exact = "keep" if report.source and report.source.dtype == "float32" else "float32"
        written += f" (rounded; --dtype {exact} is exact)"
    lines += [("would write", written), *_details(report)] if report.status == "planned" else [("wrote", written)]
    return lines + pushed + _block("continue with" if report.kind == "resume" else "load with", report.usage)


def _details(report: Report) -> Lines:
    """What a dry run shows beyond the summary."""
    left_out: dict[str, list[str]] = {}
    for key, reason in report.unused.items():
        left_out.setdefault(reason, []).append(key)
    files = [("", f"  {path}   {size_text(size)}") for path, size in report.files.items()]
    return files + [("left out", f"{reason}: {some(keys, 1)}") for reason, keys in left_out.items()]


def _inspection(report: InspectReport, tensors: bool) -> Lines:
    lines = _source(report.source) or [("path", report.path)]
    lines.append(("complete", "yes: every shard is here, at its full length" if report.complete else "no"))
    lines += [("steps", some(report.steps, 20))] if report.steps else []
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


def summary(report: BaseReport, tensors: bool = False) -> str:
    lines: Lines = []
    if isinstance(report, Report):
        lines = [] if report.status == "failed" else _output(report)
    elif isinstance(report, InspectReport):
        lines = _inspection(report, tensors)
    elif isinstance(report, PushReport):
        lines = [("pushed", f"{report.output} to {report.url}")]
    elif isinstance(report, VerifyReport):
        lines = [("output", report.output), *_source(report.source), *_findings(report.notes, report.checks)]
        if report.source:
            lost = "; ".join(report.only_in_checkpoint) or "nothing of the model"
            lines.append(("before deleting", f"deleting {report.source.name} would lose {lost}"))
    return "\n".join(f"{label:<15}  {text}" for label, text in lines)
