"""Shard files that do not belong. A fine-tune stays near its base, and every rank's part of it about equally near."""

import copy
import math
from collections.abc import Callable, Collection, Hashable
from itertools import combinations
from statistics import NormalDist, fmean, median, quantiles
from typing import NamedTuple

from fsdp_convert import thresholds
from fsdp_convert.checks.row_order import find_misordered
from fsdp_convert.checks.sample import BaseSample, BaseUnreadable, Window
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.contents import Contents
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check, Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.sampling import cosine, grouped, sample_box, tensor_kind
from fsdp_convert.tensors.stored import Stored

_NEXT_STEP = "Copy the checkpoint again, or use another step. To go on anyway, pass --skip-check shards."
_COPIES_PER_FILE = 5
_SUSPECTS = 4  # that are sampled again
_TINY = 1e-30  # stands for a distance of zero, which has no logarithm
_LARGEST_LOG = math.log(4)  # larger ratios count as this, so that one odd matrix does not drown the rest


class Distance(NamedTuple):
    """How far one file's part of a matrix has moved in training."""

    file: Place
    peers: Hashable  # the same for the distances that should be about equal
    kind: str
    value: float


def check_against_base(sample: BaseSample, skip: Collection[str]) -> list[Check]:
    """Refuse misplaced files and rows. Tensors that are merely unlike the base's draw a note."""
    skeleton = sample.skeleton
    try:
        sample.draw()
        misordered = find_misordered(sample)
    except BaseUnreadable as error:
        text = f"not compared with the base, whose weights cannot be read: {error}"
        skeleton.notes.add("note", "base-unreadable", text)
        return []
    windows = [window for window in sample.windows if not math.isnan(window.correlation)]
    body = [window for window in windows if sample.is_in_body(window.name)]
    unlike_files = _unlike_files(body, misordered)
    if "row-order" not in skip:
        _refuse_misordered([window for window in misordered if window.file not in unlike_files], skeleton)
    if unlike_files and "shards" not in skip:
        raise CheckpointError(
            f"The rows in {_names(unlike_files)} are not those of {skeleton.base.name} that belong there, so the files "
            f"are swapped, damaged or from another run. {_NEXT_STEP}"
        )
    parts = [*grouped(body, lambda w: tensor_kind(w.name)).values(), *grouped(body, lambda w: w.file).values()]
    is_related = any(median(window.correlation for window in part) > thresholds.UNLIKE for part in parts)
    if is_related and "shards" not in skip:
        first = _distances(sample, sample.windows)
        refuse_outliers(first, skeleton.base.name, lambda files: _distances(sample, sample.draw_again(files)))
    # `--raw` has no class and no base, and an adapter's frozen weights have a comparison of their own.
    if skeleton.architecture.class_name and not skeleton.trained.adapter:
        _note_unlike(windows, is_related, skeleton)
    shards = counted(len({window.file for window in windows}), "shard")
    return [Check("base", "passed", f"{shards} compared with the base")] if is_related and "shards" not in skip else []


def check_rounded_copies(contents: Contents, notes: Notes) -> None:
    """Where master weights were saved with their 16-bit copies, each file's values must round to those."""
    chunks = [
        (master.file(number), sample_box(box), master, rounded)
        for name, rounded in contents.rounded.items()
        if isinstance(master := contents.tensors[name], Stored)
        for number, box in enumerate(master.boxes())
    ]
    by_file, differing, unlike = grouped(chunks, lambda chunk: chunk[0]), [], []
    for file, own in by_file.items():
        largest = sorted(own, key=lambda chunk: chunk[1].numel)[-_COPIES_PER_FILE:]
        pairs = [
            [copy.copy(side).read(box, rounded.dtype).flatten().double() for side in (master, rounded)]
            for _, box, master, rounded in largest
        ]
        if 2 * sum(ours.allclose(theirs, 0, 0, equal_nan=True) for ours, theirs in pairs) <= len(pairs):
            differing.append(file)
            if median(cosine(*pair) or 0 for pair in pairs) < thresholds.UNLIKE:
                unlike.append(file)
    # A script may have changed either side before it saved, as a schedule-free optimizer does, but not on one rank.
    if odd := differing if len(differing) < len(by_file) else unlike:
        raise CheckpointError(
            f"The master weights in {_names(odd)} do not round to the 16-bit weights that were saved with them, so "
            f"the files are swapped, or from another step or run. {_NEXT_STEP}"
        )
    if differing:
        text = f"the master weights in {contents.place} do not round to its 16-bit weights; the masters are read"
        notes.add("warning", "masters-differ", text)


def _distances(sample: BaseSample, windows: list[Window]) -> list[Distance]:
    windows = [w for w in windows if sample.trains_evenly(w.name) and not math.isnan(w.distance)]
    return [
        Distance(file, (tensor, name), tensor_kind(name), fmean(window.distance for window in own))
        for (file, tensor, name), own in grouped(windows, lambda w: (w.file, w.tensor, w.name)).items()
    ]


def refuse_outliers(
    distances: list[Distance], start: str, measure_again: Callable[[list[Place]], list[Distance]] | None = None
) -> None:
    """Refuse the files that lie nearer to the start of training than the others, or further from it.

    Some rows move far more than others, so distances that come from a sample must be confirmed by a second one.
    """
    if not (ratios := _find_outliers(distances)):
        return
    files = sorted(ratios, key=lambda file: -abs(ratios[file]))
    if measure_again and not _find_outliers(measure_again(files[:_SUSPECTS])):
        return
    worst = abs(ratios[files[0]])
    factor = f"{math.exp(worst):.2f} times" + " or more" * (worst >= _LARGEST_LOG)
    raise CheckpointError(
        f"The weights in {_names([file for file in files if abs(ratios[file]) > 0.75 * worst])} do not go with the "
        f"other ranks': their distances from {start} differ by {factor}. The folder mixes files of different steps or "
        f"runs. {_NEXT_STEP}"
    )


def _find_outliers(distances: list[Distance]) -> dict[Place, float]:
    """Frozen matrices cannot show a file of another step, and would hide it, so the others are tried first."""
    groups = [same for same in grouped(distances, lambda d: d.peers).values() if len({d.file for d in same}) > 1]
    return _outliers([same for same in groups if all(distance.value for distance in same)]) or _outliers(groups)


def _outliers(groups: list[list[Distance]]) -> dict[Place, float]:
    """The logarithm of each file's distance over the other files', for the files in which it is surely not zero.

    In a sound run one kind of matrix can differ by rank, as a fused query, key and value does. Another step differs
    in all kinds.
    """
    by_file = grouped((pair for same in groups for pair in _log_ratios(same)), lambda pair: pair[0].file)
    means = {file: fmean(ratio for _, ratio in own) for file, own in by_file.items()}
    pooled_noise, found = _noise_within_files(by_file, len(groups)), {}
    usual = _usual_among(list(means.values()))
    for file, own in by_file.items():
        sign = math.copysign(1, mean := means[file])
        kinds = sorted(sign * fmean(r for _, r in same) for same in grouped(own, lambda pair: pair[0].kind).values())
        weakest = kinds[int(len(kinds) * (1 - thresholds.AGREEING_KINDS))]
        if len(kinds) > 1 and abs(mean) > usual and min(abs(mean), 2 * weakest) > math.log(thresholds.DISTANCE_RATIO):
            noises = (noise for noise in (pooled_noise, _noise_without(file, groups)) if noise.freedom > 0)
            if any(noise.chance(mean, len(own)) * len(by_file) < thresholds.CHANCE for noise in noises):
                found[file] = mean
    return found


def _usual_among(means: list[float]) -> float:
    """The largest mean that so many sound files reach. Each has few rows, and some rows move more in every layer.

    The scatter is Rousseeuw and Croux's Qn, which still holds when half of the files are of another step.
    """
    if len(means) < thresholds.MANY_FILES:
        return 0.0
    differences = [abs(one - other) for one, other in combinations(means[:: 1 + len(means) // 256], 2)]
    return 2.22 * quantiles(differences)[0] * NormalDist().inv_cdf(1 - thresholds.CHANCE / 2 / len(means))


class _Noise(NamedTuple):
    """How much the logarithm of one ratio scatters in a sound file."""

    variance: float
    freedom: int

    def chance(self, mean: float, count: int) -> float:
        """The two-sided tail of Student's t, by way of the normal deviate that is about equally unlikely."""
        t_squared = mean**2 * count / max(self.variance, _TINY)
        return math.erfc(math.sqrt((self.freedom - 0.5) * math.log1p(t_squared / self.freedom) / 2))


def _noise_within_files(by_file: dict[Place, list[tuple[Distance, float]]], group_count: int) -> _Noise:
    """From the ratios' scatter about each file's mean, which two files are enough for."""
    means = {file: fmean(ratio for _, ratio in own) for file, own in by_file.items()}
    residuals = [abs(ratio - means[file]) for file, own in by_file.items() for _, ratio in own]
    if (freedom := len(residuals) - group_count - len(by_file) + 1) < 1 or not group_count:
        return _Noise(0.0, 0)
    # The mean absolute residual is swayed less by one odd matrix than the mean square is.
    return _Noise(math.pi / 2 * fmean(residuals) ** 2 * len(residuals) / (len(residuals) - len(by_file)), freedom)


def _noise_without(file: Place, groups: list[list[Distance]]) -> _Noise:
    """From how well the other files agree. Among a few files, a foreign one would inflate the scatter of all."""
    logs = [[math.log(max(d.value, _TINY)) for d in same if d.file != file] for same in groups]
    freedom = sum(len(same) - 1 for same in logs)
    squares = sum((log - mean) ** 2 for same, mean in zip(logs, map(fmean, logs)) for log in same)
    return _Noise(1.5 * squares / max(freedom, 1), freedom)  # the median of two others adds half as much again


def _log_ratios(same: list[Distance]) -> list[tuple[Distance, float]]:
    """Each distance with the logarithm of its ratio to the median of the other files'."""
    logs = sorted(((math.log(max(d.value, _TINY)), d.file) for d in same), key=lambda pair: pair[0])
    files = {distance.file for distance in same}
    logs = logs[:: 1 + len(files) // 64]  # this many give the median well enough
    others = {file: median(log for log, other in logs if other != file) for file in files}
    ratios = (math.log(max(d.value, _TINY)) - others[d.file] for d in same)
    return [(d, max(-_LARGEST_LOG, min(ratio, _LARGEST_LOG))) for d, ratio in zip(same, ratios)]


def _unlike_files(body: list[Window], misordered: list[Window]) -> list[Place]:
    """The files with nothing like the base in them: it is found in other files, or only these files are unlike it."""
    by_file = grouped(body, lambda window: window.file)
    unlike_share = {file: fmean(window.is_unlike for window in own) for file, own in by_file.items()}
    moved = {window.tensor for window in misordered}
    in_sound_files = {key for w in body if unlike_share[w.file] < 0.5 for key in (w.tensor, w.name)}
    found = []
    for file, own in by_file.items():
        has_many_kinds = len({tensor_kind(window.name) for window in own}) >= thresholds.UNLIKE_KINDS
        stands_alone = has_many_kinds and any(in_sound_files & {window.tensor, window.name} for window in own)
        if unlike_share[file] > thresholds.UNLIKE_SHARE and (stands_alone or any(w.tensor in moved for w in own)):
            found.append(file)
    return found


def _names(files: list[Place]) -> str:
    return f"{some(sorted(file.name for file in files), 8)} of {files[0].parent}"


def _refuse_misordered(windows: list[Window], skeleton: Skeleton) -> None:
    if windows:
        raise CheckpointError(
            f"The rows or experts of {some(dict.fromkeys(window.name for window in windows))} are out of order: the "
            f"checkpoint has {skeleton.base.name}'s, but in other places. The trainer keeps them in another order than "
            "this class does, or labelled its pieces wrongly. Describe its order with --names, or export with the "
            "trainer's own tool. If they were reordered on purpose, pass --skip-check row-order."
        )


def _note_unlike(windows: list[Window], is_related: bool, skeleton: Skeleton) -> None:
    by_name, base = grouped(windows, lambda window: window.name), skeleton.base.name
    fewest = (thresholds.MATCH_SIGMAS / (1 - thresholds.UNLIKE)) ** 2  # values, or chance decides their correlation
    telling = {name: own for name, own in by_name.items() if sum(window.box.numel for window in own) >= fewest}
    unlike = [name for name, own in telling.items() if 2 * sum(window.is_unlike for window in own) >= len(own)]
    if not windows:
        text = "no base weights to compare with, so misplaced shards or rows would go unnoticed"
        skeleton.notes.add("note", "no-base-weights", text)
    elif not is_related:
        text = f"the weights are unlike {base}'s, as if trained from scratch or from another base"
        skeleton.notes.add("note", "unrelated-to-base", text)
    elif unlike:
        text = f"{some(unlike)}: unlike {base}'s, as after pruning, a new initialisation or a change of layers"
        skeleton.notes.add("note", "unlike-base", text)
