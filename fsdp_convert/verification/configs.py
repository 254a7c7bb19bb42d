"""An output's settings against the trained model's. A short input's logits show only some of them."""

from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.architecture import Json
from fsdp_convert.libraries.assembly import Assembly
from fsdp_convert.libraries.differences import brief, model_differences
from fsdp_convert.messages import some
from fsdp_convert.reports import Notes

_SCALE_FIELDS = ("lora_alpha", "use_rslora", "alpha_pattern")


def scale_changes(old: Json, new: Json) -> dict[str, tuple[object, object]]:
    """The fields in which two adapter configs give the same factors another strength, each with both values."""
    values = {name: (old.get(name), new.get(name)) for name in _SCALE_FIELDS}
    return {name: (before, after) for name, (before, after) in values.items() if (before or None) != (after or None)}


def config_changes(written: Assembly, trained: Assembly) -> list[str]:
    changes = model_differences(written.architecture.parsed_config, trained.architecture.parsed_config)
    return [f"{name} is {brief(found)} in place of {brief(wanted)}" for name, (found, wanted) in changes.items()]


def check_configs(written: Assembly, trained: Assembly, notes: Notes) -> None:
    """An adapter's scale must be the trained one. Other changes can be deliberate, such as a longer context."""
    if written.adapter_config and trained.adapter_config:
        for name, (found, wanted) in scale_changes(written.adapter_config, trained.adapter_config).items():
            raise VerificationError(
                f"The output's adapter_config.json has {name} {found}, but the adapter was trained with {wanted}. "
                "Correct that field, or convert again."
            )
    if changes := config_changes(written, trained):
        notes.add(
            "warning", "config-differs", f"the output's config is not the one that was trained with: {some(changes)}"
        )
