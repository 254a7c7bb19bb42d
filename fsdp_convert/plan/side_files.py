"""The files beside the weights that make an output a drop-in for its base."""

import re
from typing import Any

import torch

from fsdp_convert.checkpoint.file_names import LOADED_FOLDERS, FileKind
from fsdp_convert.formats.damage import read_json
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.differences import differences
from fsdp_convert.messages import some
from fsdp_convert.options import StrPath
from fsdp_convert.plan.copying import Files, json_bytes, listed, read_files, read_from_run
from fsdp_convert.plan.quantising import Quantisation
from fsdp_convert.plan.saved_tokenizer import SavedTokenizer
from fsdp_convert.plan.tokenizer import TokenizerChoice
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place

# The settings of a model that its processor repeats.
_INPUT_FIELDS = (
    *("image_size", "patch_size", "temporal_patch_size", "spatial_merge_size", "num_channels", "num_mel_bins"),
    *("image_seq_length", "mm_tokens_per_image", "vision_feature_select_strategy", "sampling_rate"),
)
# transformers 5 nests these files in processor_config.json, where they outrank the files themselves.
_NESTED = {
    "image_processor": "preprocessor",
    "feature_extractor": "preprocessor",
    "video_processor": "video_preprocessor",
}
_EOS = "eos_token_id"
_OTHER_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")
_MAX_OTHER_BYTES = 32 << 20  # of all the files that no rule knows
_MAX_OTHER_FILES = 32
_TENSOR_FILE = re.compile(r".*\.(bin|pt|pth|npz|npy|pkl)")
# The output has its own of these, or they describe only the base, so they are not named as left out.
_REPLACED = (FileKind.CONFIG, FileKind.DESCRIPTION, FileKind.HIDDEN, FileKind.TOKENIZER_SETTINGS)
_UNNAMED_FOLDER = re.compile("|".join([r"\..*|__pycache__|\d+_\w+", *LOADED_FOLDERS]))
_MTP_COUNT = re.compile(r"(num_)?(nextn|mtp)_\w*layers|num_mtp_modules")


def model_files(
    skeleton: Skeleton,
    tokenizer: StrPath | None,
    dtype: torch.dtype | None,
    quantised: Quantisation | None = None,
    *,
    is_for_inference: bool = True,
) -> Files:
    """The configs, tokenizer, processor and the base's other files, for weights that are mostly of `dtype`."""
    architecture = skeleton.architecture
    if skeleton.is_raw:
        return {} if skeleton.base.is_own_config else _given_config(skeleton)
    choice = TokenizerChoice(skeleton, tokenizer, is_for_inference)
    saved, configs = SavedTokenizer({}), architecture.config_files(dtype)
    if architecture.reads_text:
        saved = choice.choose()
        saved.files |= _processor_files(skeleton, choice.given)
    if architecture.generates and (generation := generation_config(skeleton, saved.token_id("eos_token"))):
        configs["generation_config.json"] = generation
    if "config.json" in configs and architecture.generates and saved.files:
        configs["config.json"] = _with_eos(configs["config.json"], skeleton, saved, choice)
    if "config.json" in configs and architecture.reads_text and architecture.task_type == "SEQ_CLS":
        configs["config.json"] = _with_padding(configs["config.json"], skeleton, saved)
    if quantised:
        configs["config.json"] = _joined(configs["config.json"], quantised.config)
    elif skeleton.base.is_quantized:
        _note_plain_output(skeleton)
    settings = [architecture.config, *(saved.document(name) for name in saved.files if name.endswith("_config.json"))]
    made = saved.files | {name: json_bytes(document) for name, document in configs.items()}
    made |= quantised.files if quantised else {}
    _name_left_out(skeleton)
    _report_passthrough(skeleton)
    return _inherited_files(skeleton, set(made), with_code=any("auto_map" in each for each in settings)) | made


def _joined(config: Json, more: Json) -> Json:
    nested = {key: _joined(config[key], value) for key, value in more.items() if isinstance(config.get(key), dict)}
    return config | more | nested


def _note_plain_output(skeleton: Skeleton) -> None:
    weights = skeleton.base.weights
    if not skeleton.unmerged:
        skeleton.notes.add(
            "correction",
            "quantization-config-dropped",
            "quantization_config is dropped, since the checkpoint's weights are not quantised",
        )
    elif weights.tensors:
        advice = "" if weights.scheme == "bitsandbytes" else " (--quantize base keeps their form)"
        skeleton.notes.add(
            "note", "dequantised", f"the base's {weights.scheme} weights are dequantised into a plain model{advice}"
        )


def _given_config(skeleton: Skeleton) -> Files:
    """For --raw with --base. Software that has the class, such as a server with a draft head, needs its config."""
    base = skeleton.base
    skeleton.notes.add("note", "config-copied", f"config.json is that of {base.name}, unchecked against the tensors")
    made = {"config.json": json_bytes(base.config)}
    return _inherited_files(skeleton, set(made), with_code="auto_map" in base.config) | made


def _processor_files(skeleton: Skeleton, given: Place | None) -> Files:
    """Each file comes from the first that has it of --tokenizer, the checkpoint and the base."""
    base, checkpoint, notes = skeleton.base, skeleton.checkpoint, skeleton.notes
    own = read_files(given, listed(given, FileKind.PROCESSOR), notes) if given else {}
    for folder in checkpoint.sidecars.side_folders():
        paths = [path for path in listed(folder, FileKind.PROCESSOR) if path not in own]
        own |= read_from_run(folder, paths, checkpoint.place, notes)
    old = read_files(base.folder, [path for path in listed(base.folder, FileKind.PROCESSOR) if path not in own], notes)
    saved = SavedTokenizer(old | own)
    if "processor_config.json" in old:
        outer = saved.document("processor_config.json")
        inner = {key: f"{stem}_config.json" for key, stem in _NESTED.items() if key in outer}
        if trained := {key: saved.document(name) for key, name in inner.items() if name in own}:
            saved.files["processor_config.json"] = json_bytes(outer | trained)
    if old and not own:
        architecture = skeleton.architecture
        found = differences(architecture.as_saved(base.plain_config).parsed_config, architecture.parsed_config)
        if changed := [".".join(path) for path, _, _ in found if path[-1] in _INPUT_FIELDS]:
            notes.add(
                "warning",
                "processor-from-base",
                f"training changed {some(changed)}, but the only processor is the base's. Pass --tokenizer with the "
                "folder of the processor that was trained with",
            )
    return saved.files


def _with_padding(config: Json, skeleton: Skeleton, tokenizer: SavedTokenizer) -> Json:
    """A decoder classifies a text by its last token, which it finds in a batch by the config's pad_token_id."""
    text = skeleton.architecture.text_settings
    if getattr(text, "pad_token_id", None) is not None:
        return config
    pad, rows = tokenizer.token_id("pad_token"), skeleton.architecture.vocabulary
    # If the trained config is known to have none, padding with eos would move the token that the head reads.
    would_change = pad == tokenizer.token_id("eos_token") and skeleton.checkpoint.sidecars.config_folder()
    if pad is None or would_change or (rows and pad >= rows):
        skeleton.notes.add(
            "warning" if tokenizer.files else "note",  # with no tokenizer, nothing says that texts were ever padded
            "no-pad-token",
            "config.json has no pad_token_id, so the classifier takes only one text at a time. Set it to the id that "
            "training padded with",
        )
        return config
    skeleton.notes.add(
        "assumption",
        "pad-token-from-tokenizer",
        f"pad_token_id is the tokenizer's, {pad}; a classifier needs one for batches",
    )
    return _with_token(config, "pad_token_id", pad)


def _with_eos(config: Json, skeleton: Skeleton, tokenizer: SavedTokenizer, choice: TokenizerChoice) -> Json:
    """Trainer puts a new eos in the live config too. A base's own disagreement with its tokenizer is left alone."""
    eos, old = tokenizer.token_id("eos_token"), getattr(skeleton.architecture.text_settings, "eos_token_id", None)
    is_new = eos not in _as_list(old) and eos != choice.pretrained.token_id("eos_token")
    if eos is None or not is_new or eos >= (skeleton.architecture.vocabulary or 0):
        return config
    new = [eos, *old] if isinstance(old, list) else eos
    skeleton.notes.add("correction", "eos-token", f"eos_token_id {old} -> {new} (the trained tokenizer's)")
    return _with_token(config, "eos_token_id", new)


def _with_token(config: Json, name: str, value: int | list[int]) -> Json:
    nested = {"text_config": config["text_config"] | {name: value}} if config.get("text_config") else {}
    return config | nested | {name: value}


def generation_config(skeleton: Skeleton, eos: int | None) -> Json:
    """`eos` is the tokenizer's. It is added to the stop tokens, as are those of the checkpoint's own configs."""
    place = skeleton.base.folder / "generation_config.json"
    document = read_json(place) if place.is_file() else {}
    own = skeleton.checkpoint.sidecars.json("generation_config.json")
    text, changed = skeleton.architecture.text_settings, _changed_tokens(skeleton)
    stops = _as_list(document.get(_EOS, getattr(text, _EOS, None)))
    trained = [*_as_list(eos), *_as_list(own.get(_EOS)), *_as_list(changed.pop(_EOS, None))]
    added = [token for token in dict.fromkeys(trained) if token not in stops]
    document |= {key: token for key, token in changed.items() if document}
    if not own.get("_from_model_config"):
        document |= {key: value for key, value in own.items() if key not in (_EOS, "transformers_version", "use_cache")}
    if added and not document:
        document = {key: value for key in _OTHER_TOKENS if (value := getattr(text, key, None)) is not None}
    if added:
        skeleton.notes.add(
            "correction", "stop-tokens", f"stop tokens {stops} -> {added + stops} (the eos that was trained with)"
        )
    if added or (document and own and _EOS not in document):
        document[_EOS] = added + stops
    if skeleton.is_resized and (rows := skeleton.architecture.vocabulary):
        tokens = {
            key: _as_list(value) for key, value in document.items() if key.endswith(("_token_id", "suppress_tokens"))
        }
        if beyond := [key for key, ids in tokens.items() if any(isinstance(n, int) and n >= rows for n in ids)]:
            skeleton.notes.add(
                "warning",
                "token-out-of-range",
                f"generation_config.json has {some(beyond)} beyond the {rows} rows of the resized embeddings",
            )
    return document


def _changed_tokens(skeleton: Skeleton) -> Json:
    """The special tokens' ids in which the checkpoint's config differs from the base's."""
    architecture = skeleton.architecture
    old, new = architecture.as_saved(skeleton.base.plain_config).text_settings, architecture.text_settings
    tokens = {key: getattr(new, key, None) for key in (_EOS, *_OTHER_TOKENS)}
    return {key: token for key, token in tokens.items() if token not in (None, getattr(old, key, None))}


def _as_list(tokens: Any) -> list[int]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list) else [tokens]


def _inherited_files(skeleton: Skeleton, made: set[str], *, with_code: bool) -> Files:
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
        may_be_weights = _TENSOR_FILE.fullmatch(path) and sizes[path] >= model_bytes
        if total + sizes[path] <= _MAX_OTHER_BYTES and not may_be_weights:
            chosen.append(path)
            total += sizes[path]
    return sorted(chosen)


def _without_numbers(paths: list[str]) -> list[str]:
    return list(dict.fromkeys(re.sub(r"\d+-of-\d+", "*", path) for path in paths))


def _name_left_out(skeleton: Skeleton) -> None:
    """Name the base's tensors that the output neither replaces nor carries over."""
    architecture, weights = skeleton.architecture, skeleton.base.weights
    unmatched = (architecture.match_saved(weights.unquantised) if weights.obstacle else skeleton.from_base).unmatched
    if not (left := sorted(unmatched.keys() - architecture.computed(unmatched) - skeleton.passthrough.keys())):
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


def _report_passthrough(skeleton: Skeleton) -> None:
    """Name the tensors that are copied from the base, and warn of those that no longer fit the corrected config."""
    shapes = {name: t.shape for name, t in skeleton.passthrough.items() if t is skeleton.base.tensors.get(name)}
    if not shapes:
        return
    text = f"carried over from the base, whose class does not load them: {some(shapes, 2)}"
    skeleton.notes.add("note", "carried-from-base", text)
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
