"""Names for an optimizer's state that is kept by position, where the order is known."""

from collections.abc import Iterator

import torch

from fsdp_convert.checkpoint.optimizer import Group, OptimizerState, Parameter
from fsdp_convert.resume.parameters import Spellings
from fsdp_convert.tensors.boxes import Shape

Names = dict[Parameter, str]


def fits(shape: Shape, whole: Shape) -> bool:
    """Whether a slot is a scalar, has its parameter's shape, or is a factor of it, as in Adafactor."""
    broadcasts = len(shape) == len(whole) and all(size in (1, full) for size, full in zip(shape, whole))
    return broadcasts or shape in ((), (1,), whole[:-1], whole[:-2] + whole[-1:])


def slot_shapes(saved: OptimizerState) -> list[tuple[Parameter, Shape]]:
    tensors = saved.contents.tensors
    return [(at, tensors[key].shape) for at, own in saved.slots().items() for key in own.values() if key in tensors]


def infer_names(saved: OptimizerState, groups: list[Group], spellings: Spellings, is_ordered: bool) -> Names | None:
    """The names that one known order gives, if it alone fits the groups' sizes and every shape.

    Shapes cannot tell a query from a key, and versions of transformers order some models differently. So where the
    checkpoint's keys are in the order of the model that saved them (`is_ordered`), that order comes first.
    """
    parameters, slots = spellings.parameters, slot_shapes(saved)
    saved_order = {name: spellings.weights[name].shape for name in spellings.saved_order()} if is_ordered else {}
    trainable = {name: parameters.shapes[name] for name in parameters.trainable}
    for shapes in (saved_order, trainable, parameters.shapes):
        fitting: list[Names] = []
        for grouping in _groupings(list(shapes), len(groups), spellings):
            if [len(names) for names in grouping] == [len(group["params"]) for group in groups]:
                named = {at: name for group, own in zip(groups, grouping) for at, name in zip(group["params"], own)}
                if all(at in named and fits(shape, shapes[named[at]]) for at, shape in slots):
                    fitting.append(named)
        if fitting:
            return fitting[0] if all(named == fitting[0] for named in fitting) else None
    return None


def _groupings(names: list[str], count: int, spellings: Spellings) -> Iterator[list[list[str]]]:
    """One group of everything, or Trainer's two by its present rule and by its older one."""
    if count == 1:
        yield [names]
    elif count == 2:
        parameters = spellings.parameters
        modules = parameters.model.named_modules()
        norms = tuple(f"{name}." for name, module in modules if isinstance(module, torch.nn.LayerNorm))
        older = {name for name in parameters.shapes if "bias" not in name and not name.startswith(norms)}
        for decayed in (parameters.decayed, older):
            first = {name for name in names if decayed.intersection(spellings.targets(name))}
            yield [[name for name in names if name in first], [name for name in names if name not in first]]
