"""Draw the time and peak memory of the convert and merge scenarios from the results file."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import results

OURS, OTHERS = "#1f6fb2", "#a3a9b0"
PANELS = [("seconds", "median time, seconds", "%.1f"), ("peak_gb", "peak memory, GB", "%.2f")]


def measured_rows(result: dict) -> list[dict]:
    rows = [row for row in result["contenders"].values() if results.figure(row, "seconds") is not None]
    return sorted(rows, key=lambda row: -results.figure(row, "seconds"))


def draw(groups: dict[str, list[dict]]) -> Figure:
    heights = [len(rows) for rows in groups.values()]
    figure = Figure(figsize=(10, 0.32 * sum(heights) + 0.6 * len(groups) + 0.4), layout="constrained")
    grid = figure.subplots(len(groups), 2, squeeze=False, sharex="col", sharey="row", height_ratios=heights)
    for panels, (title, rows) in zip(grid, groups.items()):
        labels = [row["label"].replace("`", "") for row in rows]
        colours = [OURS if label.startswith("fsdp-convert") else OTHERS for label in labels]
        panels[0].set_title(title, loc="left", fontsize=10, fontweight="bold")
        for axes, (metric, caption, style) in zip(panels, PANELS):
            bars = axes.barh(labels, [results.figure(row, metric) for row in rows], color=colours)
            axes.bar_label(bars, fmt=style, padding=3)
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_xlabel(caption)
            axes.label_outer()
    return figure


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--results", type=Path, default=results.RESULTS)
    cli.add_argument("--cache", choices=["warm", "cold"], default="warm")
    cli.add_argument("--output", type=Path, default=results.PAGE.with_name("performance.svg"))
    options = cli.parse_args()
    stored = results.load(options.results)
    groups = {
        f"{name}: {result['title']} ({options.cache} cache)": rows
        for name in ("convert", "merge")
        if (result := stored.get(name, {}).get(options.cache)) and (rows := measured_rows(result))
    }
    if not groups:
        cli.error(f"{options.results} has no {options.cache} convert or merge result. Run benchmarks.run first.")
    # A fixed salt and no date make the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "fsdp-convert", "font.size": 9}):
        draw(groups).savefig(options.output, metadata={"Date": None}, bbox_inches="tight")


if __name__ == "__main__":
    main()
