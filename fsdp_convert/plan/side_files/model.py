"""All the files beside a whole model's weights."""

import torch

from fsdp_convert.checkpoint.file_names import FileKind
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.differences import differences
from fsdp_convert.messages import some
from fsdp_convert.options import StrPath
from fsdp_convert.plan.side_files.generation import generation_config
from fsdp_convert.plan.side_files.inherited import inherited_files, report_base_tensors
from fsdp_convert.plan.side_files.kinds import Files, json_bytes, listed, read_files, read_from_run
from fsdp_convert.plan.side_files.saved_tokenizer import SavedTokenizer
from fsdp_convert.plan.side_files.tokenizer import TokenizerChoice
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


def model_files(
    skeleton: Skeleton, tokenizer: StrPath | None, dtype: torch.dtype | None, *, is_for_inference: bool = True
) -> Files:
    """The configs, tokenizer, processor and the base's other files, for weights that are mostly of `dtype`."""
    architecture = skeleton.architecture
    if architecture.library is None:
        return {}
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
    settings = [architecture.config, *(saved.document(name) for name in saved.files if name.endswith("_config.json"))]
    made = saved.files | {name: json_bytes(document) for name, document in configs.items()}
    report_base_tensors(skeleton)
    return inherited_files(skeleton, set(made), with_code=any("auto_map" in each for each in settings)) | made


def _processor_files(skeleton: Skeleton, given: Place | None) -> Files:
    """Each file comes from the first that has it of --tokenizer, the checkpoint and the base."""
    base, checkpoint, notes = skeleton.base, skeleton.checkpoint, skeleton.notes
    own = read_files(given, listed(given, FileKind.PROCESSOR), notes) if given else {}
    for folder in checkpoint.records.side_folders():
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
    would_change = pad == tokenizer.token_id("eos_token") and skeleton.checkpoint.records.config_folder()
    if pad is None or would_change or (rows and pad >= rows):
        skeleton.notes.add(
            "warning" if tokenizer.files else "note",
            "no-pad-token",  # with no tokenizer, nothing says that texts were ever padded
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
    """Converters such as llama.cpp's read the eos from config.json, and never from the generation config."""
    eos, old = tokenizer.token_id("eos_token"), getattr(skeleton.architecture.text_settings, "eos_token_id", None)
    is_new = eos not in (old if isinstance(old, list) else [old]) and eos != choice.base.token_id("eos_token")
    if eos is None or not is_new or eos >= (skeleton.architecture.vocabulary or 0):
        return config
    new = [eos, *old] if isinstance(old, list) else eos
    skeleton.notes.add("correction", "eos-token", f"eos_token_id {old} -> {new} (the trained tokenizer's)")
    return _with_token(config, "eos_token_id", new)


def _with_token(config: Json, name: str, value: int | list[int]) -> Json:
    nested = {"text_config": config["text_config"] | {name: value}} if config.get("text_config") else {}
    return config | nested | {name: value}
