"""Choosing the class that was trained, among those that the base's library offers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from fsdp_convert.checkpoint.base import Base, named_class
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.errors import ModelError
from fsdp_convert.formats.damage import read_json
from fsdp_convert.libraries.architecture import Architecture
from fsdp_convert.messages import some
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.matching import ModelMatch, match_architecture, not_this_model, other_names
from fsdp_convert.tensors.sampling import sample


def choose_class(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> ModelMatch:
    """The best fit among the classes of the base, or of each part of a pipeline."""
    found: list[tuple[ModelMatch, Notes]] = []
    refusal: ModelError | None = None
    for part in _parts(checkpoint, base, options):
        exact = [match for match, _ in found if not any(match.rank)]
        if not exact or part.named_class == exact[0].base.named_class:
            try:
                found.append((_best_class(checkpoint, part, options, remarks := Notes()), remarks))
            except ModelError as error:
                refusal = refusal or error
    if not found:
        raise refusal or ModelError(f"{base.name} has no part with a config.json. Pass a model's folder as --base.")
    rank = min(match.rank for match, _ in found)
    fitting = [(match, remarks) for match, remarks in found if match.rank == rank]
    if len(fitting) > 1:
        distances = [_distance_from_base(match) for match, _ in fitting]
        fitting = [found for found, distance in zip(fitting, distances) if distance <= 3 * min(distances)]
    (best, remarks), *others = fitting
    if others:
        names = some([best.base.subfolder, *(match.base.subfolder for match, _ in others)])
        raise ModelError(f"The checkpoint fits these parts of {base.name} equally: {names}. Pass one as --subfolder.")
    if best.base.subfolder and not options.subfolder:
        notes.add("note", "subfolder-chosen", f"the tensors fit the base's {best.base.subfolder}; --subfolder chooses")
    notes.extend(remarks)
    return best


def _distance_from_base(match: ModelMatch) -> float:
    """How far a sample of the stored weights lies from the base's. It is zero where there is nothing to compare."""
    base = match.from_base.tensors
    pairs = [
        (t, base[name]) for name, t in match.loaded.tensors.items() if name in base and base[name].shape == t.shape
    ]
    matrices = [pair for pair in pairs if len(pair[0].shape) > 1 and pair[0].numel]
    return sum(float((sample(ours) - sample(theirs)).norm()) for ours, theirs in matrices[:: len(matrices) // 8 + 1])


def _parts(checkpoint: Checkpoint, base: Base, options: SourceOptions) -> list[Base]:
    """Denoisers are trained most, so they come first. A checkpoint's own config or folder may rule the others out."""
    parts = base.parts(options.subfolder)
    if len(parts) == 1:
        return parts
    folder = checkpoint.sidecars.config_folder()
    if folder and (named := named_class(read_json(folder / "config.json"))):
        alike = [part for part in parts if part.named_class == named]
        parts = [part for part in alike if folder.name.removesuffix("_ema") == part.subfolder] or alike
        return parts or [Base(folder, checkpoint.name, is_own_config=True)]
    return sorted(parts, key=lambda part: (not _is_diffusers_model(part), "vae" in str(part.subfolder)))


def _best_class(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> ModelMatch:
    """The first candidate among those that the tensors fit best."""
    matches: list[ModelMatch] = []
    offered: list[Architecture] = []
    refusals: list[Callable[[], ModelError]] = []  # worded only if raised, since a draft of --names reads weights
    try:
        for architecture in _candidates(checkpoint, base, options, notes):
            is_first_part = architecture.part and not any(other.part for other in offered)
            if is_first_part and any(not any(match.mismatch) for match in matches):
                break
            offered.append(architecture)
            try:
                match = match_architecture(checkpoint, architecture, base, options)
            except ModelError as error:
                refusals.append(partial(ModelError, str(error)))
                continue
            if match is None:
                refusals.append(partial(not_this_model, checkpoint, architecture, base))
            elif not (matches and _is_remnant(match, matches[0])):
                matches.append(match)
                if len(offered) == 1 and not any(match.mismatch):
                    break
    except ModelError as error:
        refusals.append(partial(ModelError, str(error)))
    best = min(matches, key=lambda match: match.rank, default=None)
    is_unknown = base.named_class not in (None, *(each.class_name for each in offered)) and not options.model_class
    if offered and is_unknown and not (best and _may_stand_in(best)):
        raise _no_class(base, best.architecture if best else offered[0])
    if best is None:
        raise refusals[0]()
    if any(best.mismatch):
        _refuse_later_names(matches[0])
    _report(best, matches, offered[0], notes)
    return best


def _may_stand_in(match: ModelMatch) -> bool:
    """A user's subclass may only add modules, which are kept beside the model. Changed layers compute otherwise."""
    is_whole = not match.missing or (match.options.frozen_from_base and bool(match.base.tensors))
    own = match.unexpected.keys() - match.base.tensors.keys()
    return match.is_peft or (is_whole and not any(map(match.is_inside, own)))


def _no_class(base: Base, nearest: Architecture) -> ModelError:
    return ModelError(
        f"{base.name} names the class {base.named_class}, which {nearest.library} lacks, and the checkpoint does not "
        f"fit {nearest.class_name}. --raw writes the tensors under their own names, with the config of --base beside "
        f"them. If the base has the class in its own Python files, pass --trust-remote-code.{nearest.upgrade_advice}"
    )


def _refuse_later_names(first: ModelMatch) -> None:
    """A later release may have renamed some tensors, and a smaller class would then fit the others."""
    architecture, advice = first.architecture, first.architecture.upgrade_advice
    lacking = sum(math.prod(architecture.shapes[name]) for name in first.missing)
    if advice and lacking and lacking == sum(tensor.numel for tensor in first.unexpected.values()):
        raise ModelError(
            f"The checkpoint has {some(first.unexpected, 2)} where {architecture.class_name} has "
            f"{some(first.missing, 2)}.{advice}\n"
            f"{other_names(first.renamed, architecture, first.base) or 'Otherwise map them with --names.'}"
        )


def _is_remnant(match: ModelMatch, first: ModelMatch) -> bool:
    """Whether `match` is a smaller class that only matches what is left of `first` when frozen parts were not saved.

    Had the smaller class been trained, its tensors would not lie where the larger class keeps that part.
    """
    if match.is_peft or first.unexpected or first.outside or not first.missing:
        return False
    if match.architecture.backbone is None and first.architecture.backbone is None:  # T5 keeps its backbone at the top
        return first.missing == [first.architecture.embeddings[1]]
    is_deeper = match.prefix != first.prefix and match.prefix.startswith(first.prefix)
    return is_deeper or (match.prefix == first.prefix and first.loaded.is_direct and not match.loaded.is_direct)


def _report(best: ModelMatch, matches: list[ModelMatch], first: Architecture, notes: Notes) -> None:
    name, named = best.architecture.class_name, best.base.named_class
    if not best.architecture.is_named:
        text = f"the class is {name}, going by the tensors' names alone"
        if named:
            absent = matches[0].missing if matches[0].architecture is first and not best.is_peft else []
            lacking = f", and it lacks {some(absent, 2)}" if absent and best.prefix == matches[0].prefix else ""
            text += f" (the base is {named}{lacking}). A module of your own with these names may compute something else"
        notes.add("assumption", "class-assumed", f"{text}; --model-class chooses")
    elif named not in (name, None):
        notes.add("correction", "class-corrected", f"architectures {named} -> {name}")
    others = [match.architecture.class_name for match in matches if match is not best and match.rank == best.rank]
    alike = [other for other in others if not other.endswith("ForMultipleChoice")]
    if alike and best.architecture is not first:
        notes.add(
            "warning", "class-ambiguous", f"the tensors fit {some(alike)} as well as {name}; --model-class chooses"
        )
    if best.other_models and best.checkpoint.select is None:
        notes.add("note", "other-models", f"took the main model; --select takes {some(best.other_models.values())}")
    notes.extend(best.notes)


def _is_diffusers_model(base: Base) -> bool:
    """A few diffusers classes take an argument called model_type, but none has transformers' stamp."""
    keys = base.config.keys()
    is_stamped = "_diffusers_version" in keys and "transformers_version" not in keys
    return "_class_name" in keys and (is_stamped or "model_type" not in keys)


def _candidates(checkpoint: Checkpoint, base: Base, options: SourceOptions, notes: Notes) -> Iterator[Architecture]:
    """The likeliest comes first."""
    offered: Iterator[Architecture]
    if not _is_diffusers_model(base):
        from fsdp_convert.libraries.transformers import sentences

        offered = sentences.offer(checkpoint, base, options, notes)
    elif find_spec("diffusers"):
        from fsdp_convert.libraries.diffusers import architecture

        offered = architecture.offer(checkpoint, base, options, notes)
    else:
        raise ModelError(
            f"{base.folder} is a diffusers model ({base.named_class}), and diffusers is not installed. Run "
            "`pip install diffusers`, or use --raw to consolidate the tensors under their own names."
        )
    is_in_pipeline = bool(base.subfolder) and (base.repo / "model_index.json").is_file()
    return (replace(found, subfolder=base.subfolder, is_in_pipeline=is_in_pipeline) for found in offered)
