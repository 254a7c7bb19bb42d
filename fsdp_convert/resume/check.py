"""A checkpoint that was prepared for resuming, read back from its files and held against the model."""

import json

from fsdp_convert.checkpoint.layouts import find_layouts, find_optimizer, read_files
from fsdp_convert.checkpoint.optimizer import OptimizerState, Parameter
from fsdp_convert.checkpoint.training_state import optimizer_roots
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.state import KeyMatch
from fsdp_convert.messages import counted, some
from fsdp_convert.reports import Check
from fsdp_convert.resume.matching import fits, slot_shapes
from fsdp_convert.resume.optimizer_files import GROUPS_FILE
from fsdp_convert.resume.parameters import Parameters
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.storage.store import Place
from fsdp_convert.tensors.lazy import Lazy

_BESIDE_THE_MAIN_FILE = ("pytorch_model.bin", "adapter_model.safetensors")  # an adapter is written in two forms


def check_resume(folder: Place, skeleton: Skeleton) -> Check:
    """Trainer loads weights non-strictly and torch loads moments unchecked, so a wrong file would pass for right."""
    parameters, layout, faults = Parameters(skeleton), find_layouts(folder)[0], []
    beside = [
        read_files([folder / name]) for name in _BESIDE_THE_MAIN_FILE if skeleton.adapter and name in folder.entries
    ]
    for contents in (layout.read(), *beside):
        contents.require(contents.tensors)
        tensors = {str(contents.path(key)[-1]): tensor for key, tensor in contents.tensors.items()}
        faults += _weight_faults(tensors, parameters)
    detail = "names and shapes of the weights"
    if optimizer := find_optimizer(layout):
        contents = optimizer.read()
        contents.require(contents.tensors)
        saved = OptimizerState(contents, min(optimizer_roots(contents)))
        if (folder / GROUPS_FILE).is_file():
            faults += _state_faults(saved, json.loads((folder / GROUPS_FILE).read()), parameters)
            detail += f", and of the optimizer's state for {counted(len(saved.slots()), 'parameter')}"
    if faults:
        raise VerificationError(
            f"{folder} would not resume as the trained model: {some(faults, 6)}. The checkpoint is untouched. "
            "Please report this as a bug."
        )
    return Check("tensors", "passed", detail)


def _weight_faults(tensors: dict[str, Lazy], parameters: Parameters) -> list[str]:
    shapes, skeleton = parameters.state, parameters.skeleton
    if skeleton.adapter and tensors.keys() >= skeleton.adapter.tensors.keys():  # as PEFT's file names them
        from fsdp_convert.libraries.peft.model import load_adapter

        return load_adapter(parameters.model, {key: tensors[key] for key in skeleton.adapter.tensors}).faults()
    if skeleton.adapter:  # its frozen weights may be left to the base
        return KeyMatch(tensors, shapes, shapes.keys() - parameters.trainable, ignored=tensors).faults()
    return KeyMatch(tensors, shapes, shapes.keys() - skeleton.weights.keys()).faults()


def _state_faults(saved: OptimizerState, names: list[list[str]], parameters: Parameters) -> list[str]:
    members: list[list[Parameter]] = [group["params"] for group in saved.groups()]
    if (sizes := list(map(len, members))) != (wanted := list(map(len, names))):
        return [f"the optimizer's groups hold {sizes} parameters, not {wanted}"]
    named = {at: name for group, own in zip(members, names) for at, name in zip(group, own)}
    if strangers := [name for name in named.values() if name not in parameters.shapes]:
        return [f"the optimizer holds {some(strangers, 2)}, which the model lacks"]
    return [
        f"the state of {named.get(at, at)} is {list(shape)}, which does not fit it"
        for at, shape in slot_shapes(saved)
        if at not in named or not fits(shape, parameters.shapes[named[at]])
    ]
