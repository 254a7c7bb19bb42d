"""The lines of Python that load an output. `{output}` and `{base}` stand for those two paths."""

import torch

from fsdp_convert.checkpoint.adapters import DIFFUSERS_LORA, PEFT_PREFIX
from fsdp_convert.skeleton.extras import EXTRA_FOLDER
from fsdp_convert.skeleton.skeleton import Skeleton


def base_placeholder(depth: int) -> str:
    """If the base is an adapter, `{base1}` stands for its own base, and so on."""
    return f"{{base{depth or ''}}}"


def model_lines(skeleton: Skeleton) -> list[str]:
    architecture = skeleton.architecture
    lines = architecture.loading_lines("{output}")
    # A ControlNet does not replace the UNet that it came from.
    if architecture.is_in_pipeline and skeleton.base.named_class in (None, architecture.class_name):
        lines.append(
            f"pipeline = diffusers.DiffusionPipeline.from_pretrained({{base}}, {architecture.subfolder}=model)"
        )
    return lines + _module_lines(skeleton)


def adapter_lines(skeleton: Skeleton) -> list[str]:
    architecture, file = skeleton.architecture, f"weight_name={DIFFUSERS_LORA!r}"
    if architecture.is_in_pipeline and architecture.has_diffusers_lora:
        part, load = architecture.subfolder, f"pipeline.load_lora_weights({{output}}, {file})"
        if not architecture.reads_text and part not in ("unet", "transformer"):  # that call would skip it
            load = f"pipeline.{part}.load_lora_adapter({{output}}, prefix={architecture.lora_prefix!r}, {file})"
        return ["pipeline = diffusers.DiffusionPipeline.from_pretrained({base})", load]
    if architecture.chain:
        return architecture.loading_lines("{output}")
    if architecture.has_diffusers_lora:
        load = f"model.load_lora_adapter({{output}}, prefix=None, {file})"
    else:
        load = "model = peft.PeftModel.from_pretrained(model, {output})"
    return [*base_lines(skeleton), load, *_module_lines(skeleton)]


def base_lines(skeleton: Skeleton, dtype: torch.dtype | None = None, depth: int = 0) -> list[str]:
    """They rebuild the model as it was when the adapter was added."""
    architecture, more = skeleton.architecture, ""
    if architecture.class_name.endswith("Classification"):
        more = f", num_labels={architecture.settings.num_labels}"
    if architecture.subfolder:
        more = f", subfolder={architecture.subfolder!r}{more}"
    resize = [f"model.resize_token_embeddings({architecture.vocabulary})"] if skeleton.is_resized else []
    source, earlier = base_placeholder(depth), skeleton.base_adapter
    if earlier is None:
        return architecture.loading_lines(source, more, dtype) + resize
    lines = base_lines(earlier.trained, dtype, depth + 1)
    lines.append(f"model = peft.PeftModel.from_pretrained(model, {source}).merge_and_unload()")
    if earlier.architecture.class_name != architecture.class_name:  # as for a reward model after SFT
        lines += ["model.save_pretrained('merged-base')", *architecture.loading_lines("'merged-base'", more, dtype)]
    return lines + resize


def _module_lines(skeleton: Skeleton) -> list[str]:
    """They put the model and the tensors under extra/ back into the user's own module."""
    paths = [f"/{path}" for path in skeleton.extras.files if path.startswith(EXTRA_FOLDER)]
    if not paths:
        return []
    lines = ["module = YourModule(...)  # as the training script builds it"]
    if place := skeleton.extras.model_prefix.removesuffix(PEFT_PREFIX).removesuffix("."):
        lines.append(f"module.set_submodule({place!r}, model)")
    else:
        lines.append("module.load_state_dict(model.state_dict(), strict=False)")
    read = (f"safetensors.torch.load_file({{output}} + {path!r})" for path in paths)
    return lines + [f"module.load_state_dict({tensors}, strict=False)" for tensors in read]
