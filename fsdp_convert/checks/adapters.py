"""What an adapter's own tensors show: lost training, a file of another step, and a base that is not DoRA's."""

import math
import re
from collections.abc import Collection
from statistics import fmean

import torch

from fsdp_convert import thresholds
from fsdp_convert.checkpoint.adapters import PEFT_PREFIX
from fsdp_convert.checkpoint.lora_settings import merged_before
from fsdp_convert.checks.shards import Distance, refuse_outliers
from fsdp_convert.errors import ModelError
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import parallel_map
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import grouped, standardized, tensor_kind, varied_order
from fsdp_convert.tensors.stored import Stored

_MOST_FACTORS, _MOST_CHUNKS = 512, 8192
_START = "an untrained adapter"
_DORA_MODULES, _DORA_ROWS = 16, 32
_CONTINUED_MODULES = 32
_MAGNITUDE = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_magnitude_vector(\.weight)?")


def check_adapter(skeleton: Skeleton, skip: Collection[str]) -> None:
    if (adapter := skeleton.trained.adapter) is None:
        return
    _note_untrained(adapter.tensors, skeleton.notes)
    if "shards" not in skip and len(skeleton.sources) == 1:
        _check_sizes(adapter.tensors)
    if "continued-adapter" not in skip:
        if skeleton.base_adapter:
            _refuse_continued(adapter.tensors, skeleton.base_adapter.trained)
        else:
            _require_earlier_adapter(skeleton)
    if "dora-base" not in skip and not adapter.config.get("fan_in_fan_out"):
        _check_magnitudes(adapter.tensors, skeleton.trained)


def _require_earlier_adapter(skeleton: Skeleton) -> None:
    """Only a log can show that an adapter was merged first, unless the checkpoint holds the weights that resulted."""
    base, is_unchecked = skeleton.base.name, any(note.code == "adapter-base-assumed" for note in skeleton.notes)
    if is_unchecked and (logged := merged_before(skeleton.checkpoint.sidecars, base)):
        raise ModelError(
            f"{logged[0]} shows that training first merged the adapter {logged[1]} into {base}, and the new adapter "
            "works only on the result. Pass that earlier adapter's folder as --base. If this base already holds it, "
            "or training went on with that adapter, go on with --skip-check continued-adapter."
        )


def _refuse_continued(tensors: dict[str, Lazy], earlier: Skeleton) -> None:
    """A new adapter's `lora_B` starts at zero. One that is nearer to the base adapter's is that adapter, trained on."""
    starts = earlier.adapter.tensors if earlier.adapter else {}
    ups = {name: tensor for name, tensor in tensors.items() if name.endswith("lora_B.weight")}
    if not ups or any(name not in starts or starts[name].shape != tensor.shape for name, tensor in ups.items()):
        return
    from_zero, from_earlier = 0.0, 0.0
    for name in list(ups)[:: 1 + len(ups) // _CONTINUED_MODULES]:
        trained = _whole(ups[name])
        from_zero += float(trained.square().sum())
        from_earlier += float((trained - _whole(starts[name])).square().sum())
    if from_earlier < from_zero:
        raise ModelError(
            f"The checkpoint's adapter is {earlier.checkpoint.place} trained further, so with that as the base its "
            f"update would count twice. Pass {earlier.base.name} as --base. If training did merge it and add a new "
            "adapter, go on with --skip-check continued-adapter."
        )


def _whole(tensor: Lazy) -> torch.Tensor:
    values = tensor.read(dtype=torch.float32)
    tensor.release_all()
    return values


def _note_untrained(tensors: dict[str, Lazy], notes: Notes) -> None:
    """`lora_B` starts at zero, so zeros that remain were never trained, or never gathered."""
    starts_at_zero = ("lora_B.weight", "lora_embedding_A")  # on an embedding the two factors swap roles
    ups = {name.removeprefix(PEFT_PREFIX): t for name, t in tensors.items() if name.endswith(starts_at_zero)}
    dead, partly = [], []
    for name, tensor in ups.items():
        if (is_zero := ~_whole(tensor).flatten(1).any(dim=1)).all():
            dead.append(name)
        elif any(is_zero[rows].all() for rows in _rank_rows(tensor)):
            partly.append(name)
    if dead and len(dead) == len(ups):
        notes.add("warning", "untrained-adapter", "lora_B is all zero in every module: the adapter changes nothing")
    elif dead:  # the data may never reach a module, such as a vision tower's
        text = f"lora_B is all zero in {len(dead)} of {len(ups)} modules ({some(dead, 1)}): those were not trained"
        notes.add("note", "untrained-modules", text)
    if partly:
        notes.add(
            "warning",
            "adapter-rows-untrained",
            f"lora_B is zero in whole ranks' rows in {counted(len(partly), 'module')} ({some(partly, 1)}): "
            "those ranks' training was lost before the save, or never happened",
        )


def _rank_rows(tensor: Lazy) -> list[slice]:
    """The rows that each rank saved. A gathered tensor does not show them, but rank 0 has at most the first half."""
    shards = [box.slices[0] for box in tensor.boxes()] if isinstance(tensor, Stored) else []
    shards.append(slice((tensor.shape[0] + 1) // 2, tensor.shape[0]))
    return [rows for rows in shards if rows.stop > rows.start]


def _check_sizes(tensors: dict[str, Lazy]) -> None:
    """The size of `lora_B`, which starts at zero, is how far it has moved, so it shows a file of another step.

    Where each rank saved some whole tensors, as under Trainer, a tensor's peers are those of the other layers.
    """
    stored = (t for name, t in tensors.items() if name.endswith(("lora_A.weight", "lora_B.weight")) and t.numel)
    factors = varied_order(tensor for tensor in stored if isinstance(tensor, Stored))
    if len(factors) < 2 or all(len(t.cuts) == 1 and t.file(0) == factors[0].file(0) for t in factors):
        return
    is_one_stage, means, peaks = _share_layers(factors), list[Distance](), list[Distance]()
    for tensor in factors[:_MOST_FACTORS]:
        is_whole, kind, is_up = len(tensor.cuts) == 1, tensor_kind(tensor.name), "lora_B" in tensor.name
        if len(means) >= _MOST_CHUNKS or not (is_one_stage if is_whole else is_up):
            continue
        values = _whole(tensor).abs()
        for chunk, box in enumerate(tensor.boxes() if is_up else ()):
            if mean := float(values[box.slices].mean()):
                means.append(Distance(tensor.file(chunk), kind if is_whole else tensor, kind, mean))
        if is_whole and (peak := float(values.max())):
            peaks.append(Distance(tensor.file(0), (is_up, tensor.shape[1]), kind, peak))
    refuse_outliers(means, _START)
    # A small adapter has too few tensors of each kind, so the kinds of both factors are compared with each other too.
    # They go by their largest values, since Adam bounds how far a value moves in a step, whatever its gradient.
    by_kind = grouped(peaks, lambda peak: (peak.file, peak.peers, peak.kind))
    refuse_outliers([Distance(*key, fmean(peak.value for peak in own)) for key, own in by_kind.items()], _START)


def _share_layers(factors: list[Stored]) -> bool:
    """False for the stages of a pipeline, whose files differ as early layers do from late ones."""
    by_file = grouped(factors, lambda tensor: tensor.file(0))
    layers = [[int(re.findall(r"\d+", f"{tensor.name} 0")[0]) for tensor in own] for own in by_file.values()]
    return max(map(min, layers), default=0) <= min(map(max, layers), default=0)


def _check_magnitudes(tensors: dict[str, Lazy], skeleton: Skeleton) -> None:
    """DoRA's magnitudes start as the lengths of the base's rows, so they identify the base."""
    weights = {f"{match[1]}.weight": t for name, t in tensors.items() if (match := _MAGNITUDE.fullmatch(name))}
    base = skeleton.from_base.tensors
    names = [n for n, t in weights.items() if n in base and base[n] is skeleton.weights.get(n)]
    names = [n for n in names if base[n].shape[:-1] == weights[n].shape and n not in skeleton.architecture.embeddings]

    def compare(name: str) -> tuple[int, float, float]:
        """The count of rows, their correlation, and the correlation that training's own noise would have left."""
        rows = min(_DORA_ROWS, base[name].shape[0])
        lengths = base[name].read(Box.whole(base[name].shape).along(0, 0, rows), torch.float32).norm(dim=1)
        trained = _whole(weights[name])[:rows]
        expected = float((lengths.std() / trained.std()).nan_to_num().clamp(max=1))
        return rows - 1, float(standardized(lengths) @ standardized(trained)), expected

    found = parallel_map(compare, names[:: 1 + len(names) // _DORA_MODULES], waits=not skeleton.base.folder.local)
    if not (count := sum(rows for rows, _, _ in found)):
        return
    correlation, expected = (sum(module[0] * module[at] for module in found) / count for at in (1, 2))
    is_sure = (expected - correlation) * math.sqrt(count) > thresholds.MATCH_SIGMAS
    if is_sure and correlation < thresholds.UNLIKE * expected:
        raise ModelError(
            f"The adapter was not trained on {skeleton.base.name}: DoRA's lora_magnitude_vector starts as the lengths "
            f"of the base's rows, and is unlike those of {some(names, 1)}. Pass the model that it was trained on as "
            "--base, or go on with --skip-check dora-base."
        )
