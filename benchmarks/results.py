"""The results file and its Markdown tables. `python -m benchmarks.results` prints those of benchmarks/README.md."""

import argparse
import json
import re
from pathlib import Path
from statistics import median

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).with_name("README.md")
_MARKED = re.compile(r"<!-- table: (\w+) -->.*?<!-- end -->", re.DOTALL)
_UNITS = {"seconds": ("time", " s"), "peak_gb": ("memory", " GB")}


def load(path: Path) -> dict:
    """Scenario -> cache state -> result."""
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, scenario: str, cache: str, result: dict) -> None:
    """Replace one result and keep the others."""
    results = load(path)
    results.setdefault(scenario, {})[cache] = result
    path.write_text(json.dumps(results, indent=1) + "\n")


def figure(row: dict, metric: str) -> float | None:
    """The median time or the highest peak of a contender, if it ran and never failed."""
    if row["failed"] or not row[metric]:
        return None
    return median(row[metric]) if metric == "seconds" else max(row[metric])


def table(by_cache: dict) -> str:
    """One scenario as the page shows it. Cold times get a column beside the warm ones."""
    result = by_cache.get("warm") or by_cache["cold"]
    rows = result["contenders"]
    cold = by_cache["cold"]["contenders"] if len(by_cache) > 1 else {}
    columns = {
        "run": [row["label"] for row in rows.values()],
        "time" if "warm" in by_cache else "cold": [_shown(row, "seconds") for row in rows.values()],
        "rounds": [_rounds(row["seconds"]) for row in rows.values()],
        **({"cold": [_shown(cold[key], "seconds") if key in cold else "" for key in rows]} if cold else {}),
        "peak memory": [_shown(row, "peak_gb") for row in rows.values()],
        "ratio": ["; ".join(_ratios(result, key)) for key in rows],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return f"Measured: {result['title']}.\n\n{_markdown(list(columns), list(zip(*columns.values())))}"


def targets(result: dict) -> str:
    """Which of a scenario's targets hold. This is for whoever runs the benchmarks, and the page leaves it out."""
    rows, lines = result["contenders"], []
    for target in result["targets"]:
        noun, unit = _UNITS[target["metric"]]
        text, value, limit = f"{rows[target['key']]['label']}: {noun}", _measured(rows, target), target["limit"]
        if target["against"]:
            text, unit = f"{text} against {rows[target['against']]['label']}", "x"
        outcome = ("", "not measured") if value is None else (f"{value:.2f}{unit}", "yes" if value <= limit else "no")
        lines.append((text, f"{limit:g}{unit}", *outcome))
    return _markdown(["target", "at most", "measured", "met"], lines) + "\n"


def _measured(rows: dict, target: dict) -> float | None:
    value = figure(rows[target["key"]], target["metric"])
    other = figure(rows[target["against"]], target["metric"]) if target["against"] else 1
    return value / other if value and other else None


def _ratios(result: dict, key: str) -> list[str]:
    rows = result["contenders"]
    return [
        f"{value:.2f} of the {_UNITS[target['metric']][0]} in row {list(rows).index(target['against']) + 1}"
        for target in result["targets"]
        if target["key"] == key and target["against"] and (value := _measured(rows, target))
    ]


def _shown(row: dict, metric: str) -> str:
    if (value := figure(row, metric)) is None:
        return "failed" if row["failed"] else "not run"
    return f"{value:.1f} s" if metric == "seconds" else f"{value:.2f} GB"


def _rounds(times: list[float]) -> str:
    return f"{len(times)} ({min(times):.1f} to {max(times):.1f} s)" if len(times) > 1 else str(len(times))


def _markdown(headings: list[str], lines: list[tuple[str, ...]]) -> str:
    rule = ["---" if heading in ("run", "ratio", "target", "met") else "---:" for heading in headings]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, rule, *lines])


def _marked(name: str, results: dict) -> str:
    return f"<!-- table: {name} -->\n{table(results[name]) if name in results else 'Not measured.'}\n\n<!-- end -->"


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("results", nargs="?", type=Path, default=RESULTS)
    cli.add_argument("--update-page", action="store_true", help="replace the marked tables in the page instead")
    options = cli.parse_args()
    results = load(options.results)
    if options.update_page:
        PAGE.write_text(_MARKED.sub(lambda match: _marked(match[1], results), PAGE.read_text()))
    else:
        print(*(_marked(name, results) for name in results), sep="\n\n")


if __name__ == "__main__":
    main()
