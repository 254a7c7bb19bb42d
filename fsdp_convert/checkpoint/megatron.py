"""The settings that Megatron saves with a step: its pickled `args`, and its run_config.yaml. Nothing in them is run."""

from typing import Any

from fsdp_convert.formats.archive import Archive
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import parsing, read_yaml
from fsdp_convert.formats.unpickle import Stub
from fsdp_convert.storage.store import Place

_COMMON_STATE = "common_state/shard_0_1"  # later releases keep common.pt's content under this key, in a list
# Other releases and files call these settings otherwise.
_OLD_ARGS = {"apply_layernorm_1p": "layernorm_zero_centered_gamma", "norm_epsilon": "layernorm_epsilon"}
_IN_RUN_CONFIG = {
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}


def read_settings(contents: Contents, run_config: Place | None) -> dict[str, Any]:
    """Where both have a setting, the run config's prevails, as it does when Megatron loads the step."""
    args = _args(contents)
    settings = {new: args[old] for old, new in _OLD_ARGS.items() if old in args} | args
    if run_config:
        with parsing(run_config):
            settings |= _run_config(read_yaml(run_config))
    # ms-swift and early Megatron Bridge scale RoPE in their own code, and leave Megatron's switch off.
    if isinstance(args.get("rope_scaling"), dict) or "scale_factor" in settings:
        settings |= {"use_rope_scaling": None, "rope_scaling_factor": None, "rotary_seq_len_interpolation_factor": None}
    return {name: value for name, value in settings.items() if value is not None}


def _run_config(sections: dict[str, Any]) -> dict[str, Any]:
    model, tokenizer = sections.get("model") or {}, sections.get("tokenizer") or {}
    model = (model.get("transformer") or {}) | model
    if not model.get("should_pad_vocab"):  # then the model's size already counts the padding
        model["vocab_size"] = tokenizer.get("vocab_size")
    return {_IN_RUN_CONFIG.get(name, name): value for name, value in model.items() if value is not None}


def _args(contents: Contents) -> dict[str, Any]:
    """Megatron Bridge and scripts on megatron-core alone save none."""
    common = contents.place / "common.pt"
    with parsing(common if common.is_file() else contents.place):
        if common.is_file():
            args = Archive(common).root.get("args")
        elif _COMMON_STATE in contents.archives:
            args = contents.archives[_COMMON_STATE]().root[0].get("args")
        else:
            args = contents.archives["args"]().root if "args" in contents.archives else None
        return args.fields if isinstance(args, Stub) else dict(args or {})
