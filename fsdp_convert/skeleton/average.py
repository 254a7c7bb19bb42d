"""One skeleton for the weighted mean of several checkpoints of the same model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from fsdp_convert.checkpoint.adapters import is_peft_key
from fsdp_convert.checkpoint.skip_reasons import SkippedTensors, SkipReason
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.differences import brief, model_differences
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.compare import same_values
from fsdp_convert.tensors.computed import Mean
from fsdp_convert.tensors.dtypes import FLOATS, dtype_name
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.stored import Stored

_FACTOR = re.compile(r"lora[_.](a|b|up|down|embedding_[ab])\b", re.IGNORECASE)  # also outside PEFT


def average_skeletons(skeletons: Sequence[Skeleton], weights: Sequence[float]) -> Skeleton:
    """The last skeleton, with each tensor replaced by its mean over all of them. Adapters must be merged first."""
    last = skeletons[-1]
    if len(skeletons) == 1:
        return last
    for skeleton in skeletons:
        _refuse_factors(skeleton)
    for skeleton in skeletons[:-1]:
        _require_same_model(skeleton, last)
        _take_notes(skeleton, last)
    means = _Means(skeletons, weights)
    files = {path: means.of([other.extras.files[path] for other in skeletons]) for path in last.extras.files}
    average = replace(
        last,
        sources=tuple(skeleton.checkpoint for skeleton in skeletons),
        weights=means.of([skeleton.weights for skeleton in skeletons]),
        passthrough=means.of([skeleton.passthrough for skeleton in skeletons]),
        extras=replace(last.extras, files=files),
        unmerged=None,
    )
    means.report(last.notes)
    skipped = {tensor: skip for skeleton in skeletons for tensor, skip in skeleton.skipped.items()}
    return replace(average, skipped=SkippedTensors(skipped | means.skipped))


def _refuse_factors(skeleton: Skeleton) -> None:
    raw_names = skeleton.weights if skeleton.is_raw else ()
    if skeleton.adapter or any(_FACTOR.search(name) or is_peft_key(name) for name in raw_names):
        advice = "Pass --merge" if skeleton.adapter else "Pass --merge and --base in place of --raw"
        raise ModelError(
            f"{skeleton.checkpoint.place} holds an adapter, and the mean of adapters' factors is not the mean of the "
            f"models that they make. {advice}, to average the merged weights."
        )


def _require_same_model(other: Skeleton, last: Skeleton) -> None:
    if faults := list(_mismatches(other, last)):
        raise ModelError(
            f"{other.checkpoint.place} and {last.checkpoint.place} hold different models, which have no mean: "
            f"{some(faults)}. Pass checkpoints of one model."
        )


def _mismatches(other: Skeleton, last: Skeleton) -> Iterator[str]:
    if other.architecture.class_name != last.architecture.class_name:
        yield f"the class is {other.architecture.class_name} and {last.architecture.class_name}"
        return
    theirs, ours = _named_tensors(other), _named_tensors(last)
    for name in theirs | ours:
        if name not in theirs or name not in ours:
            yield f"{name} is only in the {'first' if name in theirs else 'second'}"
        elif theirs[name].shape != ours[name].shape:
            yield f"{name} is {list(theirs[name].shape)} and {list(ours[name].shape)}"
        elif _has_mean(theirs[name]) != _has_mean(ours[name]):
            yield f"{name} is {dtype_name(theirs[name].dtype)} and {dtype_name(ours[name].dtype)}"
    configs = (other.architecture.parsed_config, last.architecture.parsed_config)
    for name, (old, new) in model_differences(*configs).items():
        yield f"the config's {name} is {brief(old)} and {brief(new)}"


def _named_tensors(skeleton: Skeleton) -> dict[str, Lazy]:
    files = skeleton.extras.files.items()
    extras = {f"{name} of {path}": tensor for path, tensors in files for name, tensor in tensors.items()}
    return extras | skeleton.passthrough | skeleton.weights


def _take_notes(other: Skeleton, last: Skeleton) -> None:
    """A warning about any source is one about the mean. Its plain notes would only repeat the last one's."""
    for note in other.notes:
        if note.kind != "note" and note not in last.notes:
            last.notes.add(note.kind, note.code, f"{other.checkpoint.name}: {note.text}")
    if not (other.base.is_own_config or last.base.is_own_config) and other.base.name != last.base.name:
        last.notes.add(
            "warning",
            "different-bases",
            f"{other.checkpoint.place} started from {other.base.name}, and {last.checkpoint.place} from "
            f"{last.base.name}. The mean of models that share no start is rarely a working model",
        )


def _has_mean(tensor: Lazy) -> bool:
    return tensor.dtype in FLOATS or tensor.dtype.is_complex


def _is_frozen(tensors: Sequence[Lazy]) -> bool:
    """Whether the tensors are all equal. Merged ones are not compared, since that would compute each twice."""
    last = tensors[-1]
    are_stored = all(isinstance(tensor, Stored) and tensor.dtype == last.dtype for tensor in tensors)
    return all(same_values(tensor, last) if are_stored else tensor is last for tensor in tensors[:-1])


@dataclass
class _Means:
    """Makes one mean for each distinct set of tensors, so that tied names still share one object."""

    skeletons: Sequence[Skeleton]
    weights: Sequence[float]
    skipped: SkippedTensors = field(default_factory=SkippedTensors)  # of the tensors that go into no mean
    from_last: list[str] = field(default_factory=list)  # the integer tensors that differ
    made: dict[tuple[Lazy, ...], Lazy] = field(default_factory=dict)

    def of(self, states: Sequence[dict[str, Lazy]]) -> dict[str, Lazy]:
        means = {}
        for name in states[-1]:
            if (tensors := tuple(state[name] for state in states)) not in self.made:
                self.made[tensors] = self._combine(name, tensors)
            means[name] = self.made[tensors]
        return means

    def _combine(self, name: str, tensors: Sequence[Lazy]) -> Lazy:
        """Frozen weights are copied, since the sum and the division could change their last bit."""
        (*earlier, last), parameters = tensors, self.skeletons[-1].architecture.parameters
        if _has_mean(last) and not _is_frozen(tensors):
            return Mean(tensors, self.weights)
        if _has_mean(last) or all(same_values(tensor, last) for tensor in earlier):
            self.skipped.add(earlier, SkipReason.DUPLICATE)
        elif last.dtype.is_floating_point or name.endswith("weight") or name in parameters:
            raise ModelError(
                f"{name} is a quantised weight ({dtype_name(last.dtype)}) that differs between the checkpoints, and "
                "the mean of its stored values would be meaningless. Average checkpoints of unquantised weights."
            )
        else:
            self.skipped.add(earlier, SkipReason.SUPERSEDED)
            self.from_last.append(name)
        return last

    def report(self, notes: Notes) -> None:
        if self.from_last:
            notes.add(
                "note",
                "integers-not-averaged",
                f"integers have no mean, so {counted(len(self.from_last), 'tensor')} in which the checkpoints differ "
                f"came from {self.skeletons[-1].checkpoint.name}: {some(self.from_last, 3)}",
            )
