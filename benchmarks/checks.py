"""Both error rates of the statistical checks, on real fine-tunes with and without injected faults.

    python -m benchmarks.checks FOLDER [FINE_TUNE ...]

FOLDER keeps the trained weights (8 GB) between runs. `checks.md` has the method and the results.
"""

import re
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
import torch
import transformers as tf

import fsdp_convert
from benchmarks.fine_tunes import FINE_TUNES, SAVED_STEPS, base_of, train
from tests.training.synthetic import by_rows, write_trainer_checkpoint

State = dict[str, torch.Tensor]
Trial = tuple[str, bool, str]  # what was tried, whether it is sound, and the outcome
WORLD_SIZES = (2, 8, 32, 128)


def changed(state: State, pattern: str, change: Callable[[torch.Tensor], torch.Tensor]) -> State:
    return {name: change(tensor) if re.search(pattern, name) else tensor for name, tensor in state.items()}


def pruned(state: State) -> State:
    rows = changed(state, r"(up_proj|gate_proj|[qkv]_proj|h_to_4h).weight", lambda t: t * _first_half(len(t))[:, None])
    return changed(rows, r"(down_proj|o_proj|4h_to_h).weight", lambda t: t * _first_half(t.shape[1]))


def _first_half(count: int) -> torch.Tensor:
    return torch.arange(count) < count // 2


def layers_moved(state: State) -> State:
    """As when layer 1 is dropped and the last is repeated, which keeps the base's config right."""

    def source(name: str) -> str:
        later = re.sub(r"layers\.([1-9]\d*)", lambda found: f"layers.{int(found[1]) + 1}", name)
        return later if later in state else name

    return {name: state[source(name)] for name in state}


def interleaved(state: State) -> State:
    """The two halves of each head's rows, in the order that the other convention of RoPE has them."""
    return changed(
        state,
        r"(q_proj|query_key_value).weight",
        lambda t: t.view(-1, 2, 32, t.shape[1]).transpose(1, 2).reshape(t.shape),
    )


EDITS: dict[str, tuple[bool, Callable[[State], State]]] = {
    "saved in bfloat16": (True, lambda state: changed(state, "", torch.Tensor.bfloat16)),
    "pruned": (True, pruned),
    "layer dropped": (True, layers_moved),
    "layer initialised again": (True, lambda state: changed(state, r"layers\.2\.", lambda t: torch.randn_like(t) / 50)),
    "rows interleaved": (False, interleaved),
    "experts permuted": (False, lambda state: changed(state, "experts", lambda t: t[[0, 1, 4, 5, 2, 3, 6, 7]])),
}


def outcome(checkpoint: Path, base: Path | str, name: str) -> str:
    """`passed`, `warned`, or the check that refused."""
    options = {"lora_alpha": 16} if FINE_TUNES[name].adapter else {}
    try:
        report = fsdp_convert.convert(checkpoint, base=base, output=checkpoint.parent / "out", dry_run=True, **options)
    except fsdp_convert.ConversionError as error:
        return found[1] if (found := re.search(r"--skip-check ([\w-]+)", str(error))) else "reader"
    return "warned" if any(note.kind == "warning" for note in report.notes) else "passed"


def mixed(steps: list[Path], world_size: int, folder: Path) -> Iterator[tuple[str, Path]]:
    """Folders of links to the last step's files, in which some are replaced."""
    early, near, last = (step / "pytorch_model_fsdp_0" for step in steps)
    files = [f"__{rank}_0.distcp" for rank in range(world_size)]
    first, other = files[0], files[world_size // 2]
    faults = {
        "two files swapped": {first: last / other, other: last / first},
        "a file duplicated": {other: last / first},
        "a file of step 6": {other: early / other},
        "a file of step 10": {other: near / other},
        "half the files of step 10": {file: near / file for file in files[::2]},
    }
    for fault, replaced in faults.items():
        shutil.rmtree(folder, ignore_errors=True)
        (folder / last.name).mkdir(parents=True)
        for file in last.iterdir():
            (folder / last.name / file.name).hardlink_to(replaced.get(file.name, file))
        yield fault, folder


def trials(name: str, folder: Path) -> Iterator[Trial]:
    tune, base, scratch = FINE_TUNES[name], base_of(name, folder), folder / "scratch"
    if not (folder / name / f"{SAVED_STEPS[-1]}.pt").exists():
        train(name, folder)
    start = {} if tune.adapter else tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).state_dict()
    states = [start | torch.load(folder / name / f"{step}.pt", mmap=True) for step in SAVED_STEPS]
    if tf.AutoConfig.from_pretrained(base).tie_word_embeddings:
        states = [{key: tensor for key, tensor in state.items() if key != "lm_head.weight"} for state in states]
    turns = {key: turn for turn, key in enumerate(sorted(states[0], key=lambda key: states[0][key].numel()))}

    def whole(key: str, shape: torch.Size, world_size: int) -> list[tuple[int, list[int], torch.Size]]:
        """Trainer gathers an adapter, and DCP deals its tensors out by size."""
        return [(turns[key.removeprefix("model.")] % world_size, [0] * len(shape), shape)]

    layouts = [(size, by_rows) for size in WORLD_SIZES] + [(size, whole) for size in (3, 8) if tune.adapter]
    for world_size, cut in layouts:
        shutil.rmtree(scratch, ignore_errors=True)
        steps = [write_trainer_checkpoint(s, scratch / str(n), world_size, cut=cut) for n, s in enumerate(states)]
        label = f"{world_size} ranks" + ", whole tensors" * (cut is whole)
        bases: dict[str, Path | str] = {label: base}
        if world_size == 8 and not tune.adapter:
            bases[f"{label}, remote base"] = remote(base)
        for label, source in bases.items():
            for step in steps:
                yield f"as trained; {label}", True, outcome(step, source, name)
            for fault, step in mixed(steps, world_size, scratch / "mixed"):
                yield f"{fault}; {label}", False, outcome(step, source, name)
    for edit, (is_sound, change) in EDITS.items() if tune.trained == ("",) or tune.is_moe else ():
        state = change(states[-1])
        if not tune.adapter and any(tensor is not states[-1][key] for key, tensor in state.items()):
            shutil.rmtree(scratch)
            yield f"{edit}; 8 ranks", is_sound, outcome(write_trainer_checkpoint(state, scratch / "0", 8), base, name)
    shutil.rmtree(scratch)


def remote(base: Path) -> str:
    """A copy in memory, which is sampled as sparingly as a base on the Hub."""
    memory = fsspec.filesystem("memory")
    memory.store.clear()
    for file in filter(Path.is_file, base.iterdir()):
        memory.pipe(f"/base/{file.name}", file.read_bytes())
    return "memory://base"


def main(folder: str, *names: str) -> None:
    table: dict[tuple[bool, str], Counter[str]] = defaultdict(Counter)
    for name in names or FINE_TUNES:
        for what, is_sound, result in trials(name, Path(folder)):
            table[not is_sound, what][result] += 1
            if is_sound != (result == "passed"):
                print(f"{'FALSE ALARM' if is_sound else 'missed'}: {name}; {what}; {result}", flush=True)
    for (_, what), counts in sorted(table.items()):
        print(f"| {what} | {', '.join(f'{count} {result}' for result, count in counts.most_common())} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
