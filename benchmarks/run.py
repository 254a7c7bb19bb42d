"""Run the benchmarks (on Linux), print their tables, and merge them into the results file."""

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from benchmarks import results
from benchmarks.measure import ContenderFailed, measure
from benchmarks.scenarios import SCENARIOS, USUAL, Scenario
from benchmarks.shapes import SMALLER
from benchmarks.workspace import Workspace

# The other scenarios run only warm, since they measure memory, start-up or per-chunk work.
CACHES = {"cold": ["cold"], "convert": ["warm", "cold"], "merge": ["warm", "cold"]}


def parse_arguments() -> argparse.Namespace:
    cli = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = cli.add_argument
    add("--shape", choices=SMALLER, default="pythia-2.8b", help="the largest needs 60 GB of disk and 16 GB of memory")
    add("--shrink", type=int, choices=[1, 4, 16, 32], default=1, help="divides the tiny shapes' experts and ranks")
    add("--rounds", type=int, default=3, help="runs of each contender")
    add("--slow-rounds", type=int, default=1, help="at most this many for the slow rivals; 0 leaves them out")
    add("--cold-rounds", type=int, default=1, help="at most this many cold, where warm ones are run too")
    add("--only", type=_names(SCENARIOS), default=",".join(USUAL), help="scenarios; `devices` needs a GPU")
    add("--cache", type=_names(["warm", "cold"]), default="warm,cold", help=f"cold: {', '.join(CACHES)} only")
    add("--dir", type=Path, default=tempfile.gettempdir(), help="a folder on the disk to measure")
    add("--keep-inputs", action="store_true", help="leave the inputs there for the next run")
    add("--generate-only", action="store_true", help="write the inputs, leave them there, and measure nothing")
    add("--results", type=Path, default=results.RESULTS, help="the JSON file to merge into")
    return cli.parse_args()


def _names(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return text.split(",")

    return parse


def machine() -> dict:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "accelerate", "peft")}
    cores = len(os.sched_getaffinity(0))
    return {"cores": cores, "memory_gb": round(memory / 1e9), "python": platform.python_version(), **versions}


def run_scenario(scenario: Scenario, cache: str, output: Path, rounds: int, slow_rounds: int) -> dict:
    """Contenders take turns within each round, so that a busy spell falls on all of them."""
    rows = {one.key: {"label": one.label, "seconds": [], "peak_gb": [], "failed": False} for one in scenario.contenders}
    for number in range(rounds):
        for contender in scenario.contenders:
            row = rows[contender.key]
            if row["failed"] or (contender.slow and number >= slow_rounds):
                continue
            try:
                seconds, peak = measure(contender, cache, output)
            except ContenderFailed as error:
                row["failed"] = True
                print(f"{contender.label} failed: {error}", file=sys.stderr)
                continue
            row["seconds"].append(round(seconds, 3))
            row["peak_gb"].append(round(peak / 1e9, 4))
            print(f"{cache} {number + 1}/{rounds}  {seconds:6.1f} s  {contender.label}", file=sys.stderr)
    targets = [asdict(target) for target in scenario.targets]
    return {"title": scenario.title, "machine": machine(), "contenders": rows, "targets": targets}


def main() -> int:
    options = parse_arguments()
    work = Workspace(options.dir, options.shape, options.shrink)
    if options.generate_only:
        for name in options.only:
            with SCENARIOS[name](work):  # setting a scenario up generates its inputs
                pass
        return 0
    failed = False
    try:
        for name in options.only:
            known = CACHES.get(name, ["warm"])
            if not (caches := [cache for cache in options.cache if cache in known]):
                print(f"{name} is skipped: it runs only with a {known[0]} cache", file=sys.stderr)
            for cache in caches:
                rounds = options.rounds if cache == known[0] else min(options.rounds, options.cold_rounds)
                with SCENARIOS[name](work) as scenario:
                    result = run_scenario(scenario, cache, work.output, rounds, options.slow_rounds)
                results.save(options.results, name, cache, result)
                print(f"## {name}, {cache}", results.table({cache: result}), results.targets(result), sep="\n\n")
                failed |= any(row["failed"] for row in result["contenders"].values())
    finally:
        if not options.keep_inputs:
            work.delete()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
