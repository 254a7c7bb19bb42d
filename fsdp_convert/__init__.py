"""Turn FSDP shards into a Hugging Face model or LoRA adapter. The names below are the public ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fsdp_convert.api import (
    average,
    convert,
    convert_steps,
    diff,
    inspect,
    load_model,
    prepare_resume,
    push,
    verify,
    watch,
)
from fsdp_convert.errors import (
    CheckpointError,
    ConversionError,
    HubError,
    ModelError,
    OutputError,
    UsageError,
    VerificationError,
)
from fsdp_convert.reports import (
    Check,
    Deletion,
    DiffReport,
    Fidelity,
    InspectReport,
    Note,
    PushReport,
    Report,
    RunStep,
    Source,
    TensorChange,
    VerifyReport,
)
from fsdp_convert.version import VERSION as __version__

if TYPE_CHECKING:
    from fsdp_convert.callback import SaveConfigCallback, save_config
else:

    def __getattr__(name: str) -> Any:
        if name not in ("SaveConfigCallback", "save_config"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("fsdp_convert.callback"), name)  # which imports transformers


__all__ = [
    "Check",
    "CheckpointError",
    "ConversionError",
    "Deletion",
    "DiffReport",
    "Fidelity",
    "HubError",
    "InspectReport",
    "ModelError",
    "Note",
    "OutputError",
    "PushReport",
    "Report",
    "RunStep",
    "SaveConfigCallback",
    "Source",
    "TensorChange",
    "UsageError",
    "VerificationError",
    "VerifyReport",
    "__version__",
    "average",
    "convert",
    "convert_steps",
    "diff",
    "inspect",
    "load_model",
    "prepare_resume",
    "push",
    "save_config",
    "verify",
    "watch",
]
