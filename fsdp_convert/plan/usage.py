"""The lines of Python that load an output. `{output}` and `{base}` stand for those two paths."""

from fsdp_convert.skeleton.skeleton import Skeleton


def model_lines(skeleton: Skeleton) -> list[str]:
    return skeleton.architecture.loading_lines("{output}") + _module_lines(skeleton)


def adapter_lines(skeleton: Skeleton) -> list[str]:
    return [*base_lines(skeleton), "model = peft.PeftModel.from_pretrained(model, {output})", *_module_lines(skeleton)]


def base_lines(skeleton: Skeleton, more: str = "") -> list[str]:
    """They rebuild the model as it was when the adapter was added."""
    architecture = skeleton.architecture
    if architecture.class_name.endswith("Classification"):
        more = f", num_labels={architecture.settings.num_labels}{more}"
    resize = [f"model.resize_token_embeddings({architecture.vocabulary})"] if skeleton.is_resized else []
    return architecture.loading_lines("{base}", more) + resize


def _module_lines(skeleton: Skeleton) -> list[str]:
    """They put the model and the tensors under extra/ back into the user's own module."""
    paths = [path for path in skeleton.extras.files if path.startswith("extra/")]
    if not paths:
        return []
    place = skeleton.extras.model_path.removesuffix("base_model.model").removesuffix(".")
    start = (
        ["module = YourModule(...)  # as the training script builds it", f"module.set_submodule({place!r}, model)"]
        if place
        else [
            "module = YourModule(...)  # as the training script builds it",
            "module.load_state_dict(model.state_dict(), strict=False)",
        ]
    )
    return start + [
        f"module.load_state_dict(safetensors.torch.load_file({{output}} + {'/' + path!r}), strict=False)"
        for path in paths
    ]
