"""The base as a witness. A fine-tune stays close to its base, so shards and tensors that do not are suspect."""

import math
from collections.abc import Iterable
from statistics import fmean, median

from fsdp_convert.errors import CheckpointError
from fsdp_convert.libraries.state import with_aliases
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.stored import Stored, leaves
from fsdp_convert.verification.evidence.addresses import Pair
from fsdp_convert.verification.evidence.sampling import BaseUnreadable, Sampler, Score, Window
from fsdp_convert.verification.evidence.windows import WINDOW_NUMEL, grouped, kind_of

_RELATED = 0.2  # the likeness above which a tensor descends from the base's; it is a cosine of about 0.3
_SURE = 5  # standard deviations
_COPY_AGAIN = "Give each file its rank's name, or copy the checkpoint again from where it was written."


def check_against_base(skeleton: Skeleton) -> list[Check]:
    """Refuse misplaced shards, and warn of tensors that are unlike the base's. Say so if nothing can be compared."""
    base, notes = skeleton.base, skeleton.notes
    try:
        sample = sample_base(skeleton)
    except BaseUnreadable as error:
        notes.add("note", "base-unreadable", f"not compared with the base, whose weights cannot be read: {error}")
        return []
    by_file = grouped(sample, lambda window: window.file)
    strays = [windows for windows in by_file.values() if not any(window.is_in_place for window in windows)]
    _refuse_misplaced(strays, skeleton)
    if is_related(sample):
        _report_foreign(strays, skeleton)
        if skeleton.trained.adapter or not _report_unlike(sample, skeleton):  # frozen weights have their own check
            return [Check("base", "passed", f"{counted(len(by_file), 'file')} like the base")]
    elif sample and not skeleton.trained.adapter:
        notes.add(
            "note",
            "unrelated-to-base",
            f"the weights are unlike {base.name}'s, as if trained from scratch or from another base",
        )
    elif not skeleton.trained.adapter:
        notes.add(
            "note", "no-base-weights", "no base weights to compare with, so misplaced shards or rows would go unnoticed"
        )
    return []


def sample_base(skeleton: Skeleton) -> list[Window]:
    """Only matrices are sampled. Norms and biases start out constant, and training may take them anywhere."""
    base = with_aliases(skeleton.from_base.tensors, skeleton.architecture.declared_ties)
    own = set(leaves(tensor for source in skeleton.sources for tensor in source.tensors.values())) if base else set()
    pairs: dict[Stored, list[Pair]] = {}
    seen = set()
    for name, tensor in skeleton.trained.weights.items():
        start = base.get(name)
        if tensor in seen or not start or start.shape != tensor.shape or start.dtype not in FLOATS:
            continue
        seen.add(tensor)
        if sum(size > 1 for size in tensor.shape) > 1 and tensor.numel and name in skeleton.architecture.parameters:
            for stored in own.intersection(leaves([tensor])):
                pairs.setdefault(stored, []).append(Pair(name, tensor, start))
    size = sum(tensor.nbytes for tensor in leaves(base.values()))
    sampler = Sampler(size, is_remote=skeleton.base.folder.local is None)
    return sampler.sample(pairs, sum(len(source.contents.shard_files) for source in skeleton.sources))


def is_related(sample: list[Window]) -> bool:
    """Whether the model descends from the base: a third of its tensors, at least, are like the base's."""
    scores = [_total(windows) for windows in grouped(sample, lambda window: window.name).values()]
    alike = [score for score in scores if score.likeness > _RELATED and score.sigmas_above(0) > 3]
    return 3 * len(alike) >= len(scores) > 0


def base_looks_trained(sample: list[Window]) -> bool:
    """Training makes some rows of a matrix much larger than others, which no usual initialisation does."""
    full = (window for window in sample if window.score.count > WINDOW_NUMEL / 2)
    spreads = [[window.base_spread for window in group] for group in grouped(full, lambda w: w.name).values()]
    return any(max(group) > 1.5 * min(group) for group in spreads)


def _total(windows: Iterable[Window]) -> Score:
    return Score.total(window.score for window in windows)


def _falls_short(score: Score, expected: float) -> bool:
    """Whether a score is far below the expected likeness. Long training scatters scores, so the bar drops fast."""
    return expected > _RELATED and score.likeness < 0.5 * expected**2 and score.sigmas_above(expected) < -_SURE


def _refuse_misplaced(strays: list[list[Window]], skeleton: Skeleton) -> None:
    """`strays` has the windows of each file that nothing showed to be in its place."""
    findings = []
    for windows in strays:
        for rival, matching in grouped(windows, lambda window: window.rival).items():
            score = Score.total(window.rival_score for window in matching)
            is_clear = score.likeness > max(_RELATED, 2 * _total(matching).likeness) and score.sigmas_above(0) > 7
            # The best of many rivals scores a little by chance, and that must not add up over windows.
            if rival != windows[0].file and is_clear and 2 * len(matching) >= len(windows):
                findings.append((windows[0].file, rival))
    if findings:
        listed = some(f"{file.name} holds the rows of {rival.name}" for file, rival in findings)
        raise CheckpointError(
            f"The shard files in {findings[0][0].parent} are swapped or duplicated, as a comparison with "
            f"{skeleton.base.name} shows: {listed}. {_COPY_AGAIN}"
        )


def _report_foreign(strays: list[list[Window]], skeleton: Skeleton) -> None:
    """Files that are unlike the base where the same tensors' other chunks are like it. Several kinds are proof."""
    foreign, doubtful = [], []
    for windows in strays:
        body = [window for window in windows if not _is_often_replaced(window.name, skeleton)]
        is_varied = len({kind_of(window.name) for window in body}) > 1
        if is_varied and _falls_short(_total(body), median(window.usual for window in body)):
            foreign.append(body[0])
        elif _is_unlike(windows, median(window.usual for window in windows)):
            doubtful.append(windows[0])
    if not (found := foreign or doubtful):
        return
    finding = (
        f"rows in {some(window.file.name for window in found)} of {found[0].file.parent} are unlike those of "
        f"{skeleton.base.name}, though the other ranks' rows of {found[0].name} are like them"
    )
    if foreign:
        raise CheckpointError(f"The {finding}. They are damaged, or come from another run or rank. {_COPY_AGAIN}")
    skeleton.notes.add("warning", "misplaced-shard", f"the {finding}: the file may be misplaced")


def _is_often_replaced(name: str, skeleton: Skeleton) -> bool:
    """Heads and embeddings are initialised again for a new task or a new tokenizer."""
    architecture = skeleton.architecture
    return name in architecture.embeddings or not name.startswith(architecture.backbone or "")


def _is_unlike(windows: list[Window], usual: float) -> bool:
    """Values that grew in training must have lost likeness by that alone, whereas rearranged ones keep their size."""
    spread, base_spread = fmean(w.spread for w in windows), fmean(w.base_spread for w in windows)
    allowed = math.asin(base_spread / spread) / (math.pi / 2) if spread > 1.2 * base_spread else 1.0
    return _falls_short(_total(windows), min(usual, allowed))


def _report_unlike(sample: list[Window], skeleton: Skeleton) -> bool:
    """Name the tensors that are unlike the base's in whole or in part, and return whether that drew a warning."""
    by_name = grouped(sample, lambda window: window.name)
    ranked = sorted(_total(windows).likeness for windows in by_name.values())
    usual, unlike = ranked[2 * len(ranked) // 3], set()
    for name, windows in by_name.items():
        parts = sum(_is_unlike([window], usual) for window in windows)
        if _is_unlike(windows, usual) or parts >= max(2, len(windows) / 4):
            unlike.add(name)
    for windows in grouped(sample, lambda window: kind_of(window.name)).values():  # small tensors say more together
        if _is_unlike(windows, usual):
            unlike.update(window.name for window in windows)
    names = [name for name in skeleton.trained.weights if name in unlike]
    if heads := [name for name in names if _is_often_replaced(name, skeleton)]:
        skeleton.notes.add("note", "new-head", f"{some(heads, 2)}: unlike the base's, as after a new initialisation")
    if body := [name for name in names if name not in heads]:
        first_of_kind = {kind_of(name): name for name in reversed(body)}.values()
        skeleton.notes.add(
            "warning",
            "unlike-base",
            f"{len(body)} of {len(by_name)} sampled tensors are unlike those of {skeleton.base.name}, though the rest "
            f"are like them: {some(dict.fromkeys([*reversed(first_of_kind), *body]), 6)}. Unless training initialised "
            "them again, their rows are in another order or their names are mixed up, and the model is wrong",
        )
    return bool(body)
