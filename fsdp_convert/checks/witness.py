"""The live model as a witness: the converted model must give the output that training recorded."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fsdp_convert.checks.running import Runner
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.witness import WITNESS_FILE, Witness, thinned
from fsdp_convert.messages import cause
from fsdp_convert.reports import Check
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import FLOATS
from fsdp_convert.tensors.lazy import cast

_FLOAT32_NOISE = 1e-3  # what the order of sums can explain
_FEW_COLUMNS = 16  # such as a classifier's
_MARGIN = 4  # on the rounding that is simulated, which leaves out what happens within a kernel
_BFLOAT16_EPSILON = torch.finfo(torch.bfloat16).eps


def find_witness(skeleton: Skeleton) -> Witness | None:
    """The checkpoint's witness, if it has one that describes this model. Otherwise a note says why it does not."""
    checkpoint, adapter = skeleton.checkpoint, skeleton.trained.adapter
    if (file := checkpoint.sidecars.find(WITNESS_FILE)) is None:
        return None
    try:
        witness = Witness.from_bytes(file.read())
    except Exception as error:
        skeleton.notes.add(
            "warning", "witness-damaged", f"{file} is damaged ({cause(error)}), so the live model's output is unknown"
        )
        return None
    is_computed = len(skeleton.sources) > 1 or skeleton.notes.has("schedule-free")
    if is_computed or checkpoint.select or not checkpoint.sidecars.is_main_model:
        reason = "describes the model that was live, and not this one"
    elif len(witness.adapters) > 1 or (adapter and _is_another_adapter(adapter.name, witness, skeleton)):
        reason = f"was recorded with other adapters active ({', '.join(witness.adapters) or 'none'})"
    elif witness.epsilon > _BFLOAT16_EPSILON:
        reason = "comes from a quantised model, whose output differs too much for a comparison"
    else:
        return witness
    skeleton.notes.add("note", "witness-unused", f"{file.name} is not used, since it {reason}")
    return None


def _is_another_adapter(name: str, witness: Witness, skeleton: Skeleton) -> bool:
    """Trainer saves an adapter without its name, so a name counts only where the callback saved a folder for it."""
    has_folder = skeleton.checkpoint.sidecars.find(f"{name}/adapter_config.json") is not None
    return not witness.adapters or (has_folder and [name] != witness.adapters)


def check_witness(witness: Witness, written: ModelSpec, expected: Skeleton, runner: Runner) -> list[Check]:
    """The figure is that of the written files. The verdict rests on the exact weights, since rounding blurs it."""
    found = runner.run(written, partial(_output, witness))
    distance, allowed = _distance(witness.output, found), _FLOAT32_NOISE
    detail = f"{distance:.1%} from the live model's output"
    exact = replace(written, weights=expected.weights, adapter_tensors=expected.spec.adapter_tensors)
    if distance > allowed:
        found = runner.run(exact, partial(_output, witness))
        distance = _distance(witness.output, found)
        detail += f" ({distance:.1%} with the checkpoint's exact weights)"
    if distance > allowed and witness.epsilon > torch.finfo(torch.float32).eps:
        rounded = runner.run(_rounded(exact), partial(_rounded_output, witness))
        allowed += _MARGIN * _distance(found, rounded) * witness.epsilon / _BFLOAT16_EPSILON
    if distance <= allowed:
        return [Check("witness", "passed", detail)]
    if witness.class_name != type(written.architecture.module).__name__:
        expected.notes.add(
            "warning",
            "witness-of-other-class",
            f"the live model was a {witness.class_name}, and gave another output than this",
        )
        return []
    suspects = "lora_alpha, the base that the adapter was trained on, " * bool(expected.trained.adapter)
    raise VerificationError(
        f"The converted model does not give the output that the live model recorded in "
        f"{expected.checkpoint.sidecars.find(WITNESS_FILE)}: it differs by {distance:.1%}, and rounding explains "
        f"{allowed:.1%}. Check {suspects}the config (such as its RoPE settings), and that all shards come from this "
        "step. If the difference is intended, --verify tensors skips this check."
    )


def _output(witness: Witness, model: torch.nn.Module, device: torch.device) -> torch.Tensor:
    return thinned(witness.example.run(model, device)).clone()


def _rounded(spec: ModelSpec) -> ModelSpec:
    weights = {name: cast(t, torch.bfloat16) if t.dtype in FLOATS else t for name, t in spec.weights.items()}
    return replace(spec, weights=weights)


def _rounded_output(witness: Witness, model: torch.nn.Module, device: torch.device) -> torch.Tensor:
    """With every module's result rounded to bfloat16. Models differ tenfold in how much that changes their output."""

    def rounded(value: torch.Tensor) -> torch.Tensor:
        return value.bfloat16().float() if value.dtype == torch.float32 else value

    def round_result(module: torch.nn.Module, inputs: Any, result: Any) -> Any:
        return tree_map_only(torch.Tensor, rounded, result)

    for module in model.modules():
        module.register_forward_hook(round_result)
    return _output(witness, model, device)


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """The relative difference at the median position, since rounding can send a few tokens to other experts."""
    if first.shape != second.shape:
        return float("inf")
    first, second = (values.masked_fill(values.abs() > 1e30, 0.0) for values in (first, second))
    if first.shape[1] > _FEW_COLUMNS:  # logits can share an offset of a thousand, which would dwarf any difference
        first, second = (values - values.mean(dim=1, keepdim=True) for values in (first, second))
    return float(((first - second).norm(dim=1).median() / first.norm(dim=1).median().clamp(min=1e-3)).nan_to_num(1e9))
