"""What else the base holds. Each file and tensor is carried over, or named as left out."""

import re

from fsdp_convert.checkpoint.file_names import LOADED_FOLDERS, FileKind
from fsdp_convert.messages import some
from fsdp_convert.plan.side_files.kinds import Files, listed, read_files
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.boxes import Shape

_MAX_OTHER_BYTES = 32 << 20  # of all the files that no rule knows
_MAX_OTHER_FILES = 32
_TENSOR_FILE = re.compile(r".*\.(bin|pt|pth|npz|npy|pkl)")
# The output has its own of these, or they describe only the base, so they are not named as left out.
_REPLACED = (FileKind.CONFIG, FileKind.DESCRIPTION, FileKind.HIDDEN, FileKind.TOKENIZER_SETTINGS)
_UNNAMED_FOLDER = re.compile("|".join([r"\..*|__pycache__|\d+_\w+", *LOADED_FOLDERS]))
_MTP_COUNT = re.compile(r"(num_)?(nextn|mtp)_\w*layers|num_mtp_modules")


def inherited_files(skeleton: Skeleton, made: set[str], *, with_code: bool) -> Files:
    """The base's licence, and the files that a loader may need besides those that are `made` for the output."""
    base, notes = skeleton.base, skeleton.notes
    files = read_files(base.repo, listed(base.repo, FileKind.LICENCE), notes)
    if base.subfolder:
        files |= read_files(base.folder, listed(base.folder, FileKind.LICENCE), notes)
    code = listed(base.folder, FileKind.CODE)
    if with_code:
        files |= read_files(base.folder, [path for path in code if "/" not in path], notes)
    if base.is_own_config:
        return files
    taken = {*made, *files, *skeleton.extras.files, *base.weight_file_names}
    taken |= {f"{path.partition('/')[0]}/" for path in taken if "/" in path}
    if skeleton.architecture.reads_text:
        unknown = [*listed(base.folder, FileKind.UNKNOWN, FileKind.TORCH_FILE), *(path for path in code if "/" in path)]
        small = _small_enough(skeleton, [path for path in unknown if path not in taken])
        if others := read_files(base.folder, small, notes):
            notes.add("note", "files-copied", f"also copied from the base: {some(others, 8)}")
        files |= others
    paths = listed(base.folder, *(kind for kind in FileKind if kind not in _REPLACED))
    paths += [f"{name}/" for name in base.folder.folders() if not _UNNAMED_FOLDER.fullmatch(name)]
    if left := [path for path in paths if path not in taken and path not in files]:
        notes.add("note", "files-not-copied", f"not copied from the base: {some(_without_numbers(left), 12)}")
    return files


def _small_enough(skeleton: Skeleton, paths: list[str]) -> list[str]:
    """A file of tensors that has room for the model at 4 bits is likely to be its untrained weights."""
    sizes = {path: (skeleton.base.folder / path).size for path in paths}
    model_bytes = sum(tensor.numel for tensor in set(skeleton.weights.values())) // 2
    chosen, total = [], 0
    for path in sorted(paths, key=sizes.__getitem__)[:_MAX_OTHER_FILES]:
        if total + sizes[path] <= _MAX_OTHER_BYTES and not (
            _TENSOR_FILE.fullmatch(path) and sizes[path] >= model_bytes
        ):
            chosen.append(path)
            total += sizes[path]
    return sorted(chosen)


def _without_numbers(paths: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\d+-of-\d+", "*", path) for path in paths))


def report_base_tensors(skeleton: Skeleton) -> None:
    """Say what becomes of the base's tensors, where that is more than being replaced by trained ones."""
    base = skeleton.base
    if skeleton.unmerged and base.is_quantized and base.tensors:
        skeleton.notes.add(
            "note", "dequantised", f"the base's {base.weights.scheme} weights are dequantised into a plain model"
        )
    _name_left_out(skeleton)
    if untrained := {name: t.shape for name, t in skeleton.carried.items() if t is base.tensors.get(name)}:
        _check_carried(skeleton, untrained)


def _name_left_out(skeleton: Skeleton) -> None:
    architecture, weights = skeleton.architecture, skeleton.base.weights
    unplaced = (architecture.place_saved(weights.unquantised) if weights.obstacle else skeleton.from_base).unplaced
    if not (left := sorted(unplaced.keys() - architecture.computed(unplaced) - skeleton.carried.keys())):
        return
    settings = getattr(architecture.text_settings, "__dict__", {})
    declared = [key for key, count in settings.items() if _MTP_COUNT.fullmatch(key) and count]
    if weights.obstacle and architecture.generates and declared:
        skeleton.notes.add(
            "warning",
            "quantised-layers-dropped",
            f"the config has {declared[0]}, but the quantised base's {some(left, 2)} cannot be carried over. Pass the "
            "unquantised model as --base to keep them",
        )
    else:
        skeleton.notes.add(
            "note",
            "base-tensors-dropped",
            f"the base's {some(left, 2)}: no place in {architecture.class_name}, so left out",
        )


def _check_carried(skeleton: Skeleton, shapes: dict[str, Shape]) -> None:
    """Warn of tensors that were copied from the base and no longer fit the corrected config."""
    new = skeleton.architecture
    old = new.as_saved(skeleton.base.plain_config)
    if skeleton.is_resized and (stale := [name for name, shape in shapes.items() if old.vocabulary in shape[:1]]):
        skeleton.notes.add(
            "warning",
            "carried-vocabulary-stale",
            f"{some(stale, 2)} come from the base and have its {old.vocabulary} rows, but the vocabulary now has "
            f"{new.vocabulary}. Software that loads them, as for multi-token prediction, cannot use them",
        )
    before, after = (getattr(each.text_settings, "num_hidden_layers", None) for each in (old, new))
    if before != after and (stale := [name for name in shapes if f"layers.{before}." in name]):
        skeleton.notes.add(
            "warning",
            "carried-layers-stale",
            f"{some(stale, 2)} come from the base and follow its {before} layers, but there are now {after}",
        )
