"""The results file, and its Markdown tables. `python -m benchmarks.results [FILE]` prints them again."""

import json
import sys
from pathlib import Path
from statistics import median

RESULTS = Path(__file__).with_name("results.json")
_UNITS = {"seconds": ("time", " s"), "peak_gb": ("peak memory", " GB")}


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


def tables(scenario: str, cache: str, result: dict) -> str:
    rows = result["contenders"]
    lines = [f"### {scenario}: {result['title']} ({cache} cache)", ""]
    lines += ["| run | median | range | rounds | peak memory |", "| --- | ---: | ---: | ---: | ---: |"]
    lines += [_contender_line(row) for row in rows.values()]
    lines += ["", "| target | measured | at most | met |", "| --- | ---: | ---: | --- |"]
    lines += [_target_line(rows, **target) for target in result["targets"]]
    return "\n".join(lines) + "\n"


def _contender_line(row: dict) -> str:
    if (seconds := figure(row, "seconds")) is None:
        return f"| {row['label']} | {'failed' if row['failed'] else 'not run'} | | | |"
    times, peak = row["seconds"], figure(row, "peak_gb")
    return f"| {row['label']} | {seconds:.1f} s | {min(times):.1f}-{max(times):.1f} s | {len(times)} | {peak:.2f} GB |"


def _target_line(rows: dict, key: str, metric: str, limit: float, against: str | None) -> str:
    noun, unit = _UNITS[metric]
    text, value = f"{rows[key]['label']}: {noun}", figure(rows[key], metric)
    if against:
        other = figure(rows[against], metric)
        text, unit = f"{text} against {rows[against]['label']}", "x"
        value = value / other if value and other else None
    if value is None:
        return f"| {text} | | {limit:g}{unit} | not measured |"
    return f"| {text} | {value:.2f}{unit} | {limit:g}{unit} | {'yes' if value <= limit else 'no'} |"


if __name__ == "__main__":
    for name, by_cache in load(Path(sys.argv[1]) if sys.argv[1:] else RESULTS).items():
        for state, stored in by_cache.items():
            print(tables(name, state, stored))
