"""The sweep's trial for diffusers: a tiny model of any class, from its defaults with the sizes shrunk by name."""

import inspect
import itertools
import re
from pathlib import Path

import diffusers
import torch

import fsdp_convert
from tests.libraries.training import moved
from tests.sweep.trial import Outcome, brief
from tests.training.assertions import assert_same_tensors
from tests.training.synthetic import write_trainer_checkpoint

_MOST_PARAMETERS = (40_000_000, 135_000_000)  # the second is for classes that cannot be made smaller
_UNSET = {"in_channels": 32, "patch_size": 2, "sample_size": 8}  # some classes need these, and have no default
# The first pattern that matches an argument's whole name gives its largest value. Later tables shrink more.
_DEPTHS = {r".*(layers?|depth|blocks)(_per_block)?": 1}
_WIDTHS = _DEPTHS | {r".*heads": 2, r".*(ffn|intermediate|mlp|inner)\w*_(dim|size)": 64, r".*vocab_size": 64}
_ALL = _WIDTHS | {r"block_out_channels|.*_dims?": 32, r"hidden_size|dim|base_channels|d_model": 32}
_TEXT = {r"(joint|cross)_attention_dim|(text|caption|cap_feat|context|pooled)\w*_(dim|channels)": 32}


def class_names() -> list[str]:
    """Those of the library's own list of models that are built from a config."""
    classes = (getattr(diffusers, name) for name in diffusers._import_structure["models"])
    kinds = (diffusers.ModelMixin, diffusers.ConfigMixin)
    return sorted(kind.__name__ for kind in classes if inspect.isclass(kind) and set(kinds) <= set(kind.__mro__))


def _shrunk(model_class: type, sizes: dict[str, int]) -> dict[str, object]:
    arguments = {}
    for name, parameter in inspect.signature(model_class.__init__).parameters.items():
        size, value = next((size for key, size in sizes.items() if re.fullmatch(key, name)), None), parameter.default
        if size and type(value) is int:
            arguments[name] = min(value, size)
        elif size and isinstance(value, list | tuple) and all(type(item) is int for item in value):
            arguments[name] = [min(item, size) for item in value]
    return arguments


def tiny_model(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    model_class, failure = getattr(diffusers, name), None
    parameters = inspect.signature(model_class.__init__).parameters
    unset = {key: value for key, value in _UNSET.items() if key in parameters and parameters[key].default is None}
    tables = (_DEPTHS, _TEXT | _WIDTHS, _TEXT | _ALL, _TEXT | _DEPTHS)
    for limit, more, sizes in itertools.product(_MOST_PARAMETERS, ({}, unset), tables):
        try:
            with torch.device("meta"):
                size = model_class(**_shrunk(model_class, sizes) | more).num_parameters()
            if size <= limit:
                return model_class(**_shrunk(model_class, sizes) | more).eval()
            failure = MemoryError(f"{size:,} parameters remain after shrinking")
        except Exception as error:
            failure = error
    raise failure


def run_trial(name: str, folder: Path) -> Outcome:
    try:
        tiny_model(name).save_pretrained(folder / "base")
        live = moved(getattr(diffusers, name).from_pretrained(folder / "base"), 0.002)
        assert all(tensor.isfinite().all() for tensor in live.state_dict().values()), "it has uninitialised weights"
    except Exception as error:
        return Outcome(name, "not built", brief(error))
    checkpoint = write_trainer_checkpoint(live.state_dict(), folder / "run/checkpoint-1", world_size=2)
    try:
        report = fsdp_convert.convert(checkpoint, base=folder / "base", output=folder / "out", device="cpu")
        assert not [note for note in report.notes if note.kind == "warning"], report.notes
        assert_same_tensors(type(live).from_pretrained(folder / "out").state_dict(), live.state_dict())
    except Exception as error:
        return Outcome(name, "differs", brief(error))
    skipped = {check.name: check.detail for check in report.checks if check.status != "passed"}
    return Outcome(name, "same", checks_not_run=skipped)
