"""Run the sweep, each class in a child process with limits on its processor time and memory."""

import argparse
import dataclasses
import fnmatch
import gc
import json
import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import transformers as tf

from tests.sweep import tiny, trial
from tests.sweep.trial import Outcome

_SECONDS = 90
_MEMORY = 6 << 30
Trial = Callable[[str, Path], Outcome]


def _limited_trial(run_trial: Trial, name: str, folder: Path, answer: Connection) -> None:
    memory = psutil.Process().memory_info().vms + _MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
    answer.send(run_trial(name, folder))


def _in_child(run_trial: Trial, name: str) -> Outcome:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
        child = multiprocessing.get_context("fork").Process(
            target=_limited_trial, args=(run_trial, name, Path(folder), sender)
        )
        child.start()
        child.join()
    return receiver.recv() if receiver.poll() else Outcome(name, "differs", f"the trial ended with {child.exitcode}")


def _warm_up(run_trial: Trial, name: str) -> None:
    """One trial here imports and compiles what every child would otherwise pay for."""
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="sweep-") as folder:
        run_trial(name, Path(folder))
    gc.freeze()


def _summarise(library: str, outcomes: list[Outcome]) -> None:
    counts = Counter(outcome.status for outcome in outcomes)
    print(f"{library} {version(library)}, {len(outcomes)} classes:", *(f"{n} {key};" for key, n in counts.items()))
    print(f"logits compared for {sum(outcome.logits_compared for outcome in outcomes)}")
    for check, count in Counter(check for outcome in outcomes for check in outcome.checks_not_run).items():
        print(f"the {check} check did not run for {count} of those")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.sweep")
    parser.add_argument("patterns", nargs="*", default=["*"], help="class names, with wildcards")
    parser.add_argument("--results", type=Path, help="keep outcomes in this file, and skip those it holds as the same")
    parser.add_argument("--library", choices=("transformers", "diffusers"), default="transformers")
    arguments = parser.parse_args()
    class_names, run_trial, simplest = tiny.class_names, trial.run_trial, "LlamaForCausalLM"
    if arguments.library == "diffusers":
        from tests.sweep import diffusion

        class_names, run_trial, simplest = diffusion.class_names, diffusion.run_trial, "UNet2DModel"
    names = [name for name in class_names() if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)]
    kept = arguments.results.read_text().splitlines() if arguments.results and arguments.results.exists() else []
    outcomes = {fields["name"]: Outcome(**fields) for fields in map(json.loads, kept)}
    _warm_up(run_trial, simplest)
    for name in names:
        if name in outcomes and outcomes[name].status == "same":
            continue
        outcome = outcomes[name] = _in_child(run_trial, name)
        print(f"{name}: {outcome.status}", outcome.detail, outcome.checks_not_run or "", flush=True)
        if arguments.results:
            with arguments.results.open("a") as file:
                print(json.dumps(dataclasses.asdict(outcome)), file=file)
    _summarise(arguments.library, [outcomes[name] for name in names])
    return any(outcomes[name].status == "differs" for name in names)


if __name__ == "__main__":
    sys.exit(main())
