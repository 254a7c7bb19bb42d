"""Why a stored tensor is not written to the output."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from fsdp_convert.tensors.lazy import Lazy


class SkipReason(Enum):
    """Each value is the sentence that users see. `{}` stands for the name of a model or an adapter."""

    OPTIMIZER = "optimizer state"
    TRAINING_STATE = "training state"
    TRAINER_MATRIX = "a matrix among the training state, such as a callback's copy of the weights"
    LAYER_STATE = "a trainer's own state inside a layer"
    COMPUTED = "a buffer that the model computes for itself"
    NO_EFFECT = "a marker, or a counter or bias that is all zero"
    DUPLICATE = "held by another tensor"
    IDLE = "LoRA that changes nothing, on a module that the model's class does not have"
    SPARE = "a spare copy of PEFT's, whose values no other tensor has"
    FROZEN = "a frozen weight, as in the base"
    FROZEN_CHANGED = "a frozen weight that differs from the base's"
    FROZEN_UNCHECKED = "a frozen weight that was not compared with the base's"
    QUANTISED = "a frozen weight, as quantised for training"
    PROMPT_ENCODER = "the encoder of a prompt, of which PEFT saves only the output"
    OTHER_MODEL = "part of the model {}"
    OTHER_ADAPTER = "part of the adapter {}"
    SUPERSEDED = "an integer buffer, which an average takes from its last checkpoint"
    NOT_SELECTED = "not selected"

    @property
    def keeps_step(self) -> bool:
        """Whether the step must not be deleted, since nothing shows that the tensor can be done without."""
        return self not in _ACCOUNTED_FOR


# Known state, and values that the output, the base or the config still has.
_ACCOUNTED_FOR = {
    SkipReason.OPTIMIZER,
    SkipReason.TRAINING_STATE,
    SkipReason.COMPUTED,
    SkipReason.NO_EFFECT,
    SkipReason.DUPLICATE,
    SkipReason.IDLE,
    SkipReason.FROZEN,
    SkipReason.QUANTISED,
}


class Skip(NamedTuple):
    reason: SkipReason
    owner: str = ""

    def __str__(self) -> str:
        return self.reason.value.format(self.owner)


class SkippedTensors(dict[Lazy, Skip]):
    """The skip reason that each stored tensor has unless it is written after all."""

    def add(self, tensors: Iterable[Lazy], skip: Skip | SkipReason) -> None:
        """Give a reason to these tensors and to the stored ones that they are computed from. An earlier one stands."""
        skip = Skip(skip) if isinstance(skip, SkipReason) else skip
        for node in (node for tensor in tensors for node in tensor.nodes()):
            self.setdefault(node, skip)
