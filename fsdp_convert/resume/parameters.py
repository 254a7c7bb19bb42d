"""The parameters that a training script sees, and which of them each of a checkpoint's names stands for."""

from functools import cached_property

import torch

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX
from fsdp_convert.checkpoint.skip_reasons import SkippedTensors
from fsdp_convert.libraries.state import shapes_of
from fsdp_convert.options import SourceOptions
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.matching import translate
from fsdp_convert.skeleton.prefixes import model_prefixes
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.skeleton.unnamed import has_flat_parameters
from fsdp_convert.tensors.lazy import Cast, Lazy


class Parameters:
    """Those of the skeleton's model with its adapter added: in order, and each tied one under its first name.

    Under --raw there is no model, and any of the checkpoint's tensors may be a parameter.
    """

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton, self.is_raw = skeleton, skeleton.is_raw
        self.model = torch.nn.Module() if self.is_raw else _with_adapter(skeleton)
        self.state = skeleton.architecture.shapes if self.is_raw else shapes_of(self.model)  # buffers included
        self.first_names = {name: name for name in self.state} if self.is_raw else _first_names(self.model, skeleton)
        self.shapes = {name: self.state[name] for name, first in self.first_names.items() if first == name}
        frozen = {name for name, value in self.model.named_parameters() if not value.requires_grad}
        self.trainable = [name for name in self.shapes if name not in frozen]

    @cached_property
    def decayed(self) -> set[str]:
        """Those to which Trainer applies weight decay."""
        if self.is_raw:
            return set()
        from fsdp_convert.libraries.transformers.architecture import decayed_parameters

        return decayed_parameters(self.model)


def _with_adapter(skeleton: Skeleton) -> torch.nn.Module:
    if skeleton.adapter is None:
        return skeleton.architecture.module
    from fsdp_convert.libraries.peft.model import wrap

    model: torch.nn.Module = wrap(skeleton.architecture.build(), skeleton.adapter.config, skeleton.adapter.name)
    return model


def _first_names(model: torch.nn.Module, skeleton: Skeleton) -> dict[str, str]:
    """The weights decide what is tied, because training can break a tie."""
    first = {name: name for name, _ in model.named_parameters(remove_duplicate=False)}
    outer = PEFT_PREFIX if skeleton.adapter else ""
    tied = {outer + name: tuple(group) for group in skeleton.architecture.declared_ties for name in group}
    owners: dict[object, str] = {}
    for name in (name for name in first if name in tied):
        first[name] = owners.setdefault((tied[name], skeleton.weights.get(name.removeprefix(outer))), name)
    return first


class Spellings:
    """From the names under which a model was trained to those of its parameters now, as the weights went."""

    def __init__(self, parameters: Parameters, options: SourceOptions) -> None:
        self.parameters, self.options, skeleton = parameters, options, parameters.skeleton
        self.weights = {
            key.removeprefix(skeleton.prefix): tensor
            for key, tensor in skeleton.checkpoint.tensors.items()
            if key.startswith(skeleton.prefix)
        }
        self._targets: dict[str, list[str]] = {}
        self.converted: set[str] = set()  # whose values are laid out otherwise now, as fused experts are
        if skeleton.adapter is None and not has_flat_parameters(self.weights):
            self._trace()

    def _trace(self) -> None:
        marks = {name: Cast(tensor, tensor.dtype) for name, tensor in self.weights.items()}  # one node for each alias
        names: dict[Lazy, str] = {mark: name for name, mark in marks.items()}
        for target, tensor in self.place(dict(marks)).items():
            for name in (names[node] for node in tensor.nodes() if node in names):
                self._targets.setdefault(name, []).append(self.parameters.first_names[target])
                if tensor not in names:
                    self.converted.add(name)

    def place(self, tensors: dict[str, Lazy]) -> dict[str, Lazy]:
        """Treat tensors that are named and shaped like the weights as the weights were treated."""
        if self.parameters.is_raw:
            return tensors
        architecture = self.parameters.skeleton.architecture
        renamed = translate(tensors, architecture, 1, self.options.names, SkippedTensors(), Notes())
        loaded = architecture.match_state(renamed).tensors
        return {name: tensor for name, tensor in loaded.items() if name in self.parameters.first_names}

    def prefix_of(self, names: list[str]) -> str:
        """An optimizer can be built around another wrapper than the one whose weights were saved."""
        return next(iter(model_prefixes(names, [], {*self.weights, *self.parameters.first_names})), "")

    def targets(self, name: str) -> list[str]:
        """The parameters that hold what `name` held: several, if it was split since."""
        if name in self._targets:
            return self._targets[name]
        first = self.parameters.first_names
        spellings = (name, PEFT_PREFIX + name, f"{PEFT_PREFIX}{name}.weight")
        return [first[spelling] for spelling in spellings if spelling in first][:1]

    def saved_order(self) -> list[str]:
        """The weights that were parameters, in the order of the checkpoint's keys, each tied one once."""
        first: dict[str, str] = {}
        for name in (name for name in self.weights if name in self._targets):
            first.setdefault(name if name in self.converted else self._targets[name][0], name)
        return list(first.values())
