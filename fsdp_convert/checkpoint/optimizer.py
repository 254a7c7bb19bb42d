"""An optimizer's saved state, from any of the shapes that trainers flatten it into."""

import re
from dataclasses import dataclass
from typing import Any

from fsdp_convert.checkpoint.archive import Archive, plain
from fsdp_convert.checkpoint.checkpoint import Checkpoint, optimizer_roots, without_wrappers
from fsdp_convert.checkpoint.contents import Contents
from fsdp_convert.checkpoint.damage import parsing
from fsdp_convert.checkpoint.torch_files import read_torch_files
from fsdp_convert.errors import CheckpointError

Parameter = str | int  # its name, or its position where the optimizer kept no names


@dataclass
class OptimizerState:
    contents: Contents
    root: str

    def _under(self, part: str) -> dict[str, str]:
        prefix = f"{self.root}{part}."
        keys = [*self.contents.tensors, *self.contents.values, *self.contents.foreign]
        return {key.removeprefix(prefix): key for key in keys if key.startswith(prefix)}

    def slots(self) -> dict[Parameter, dict[str, str]]:
        """For each parameter that has state, the key of each of its slots, such as `exp_avg`."""
        slots: dict[Parameter, dict[str, str]] = {}
        for rest, key in self._under("state").items():
            parameter, _, slot = rest.rpartition(".")
            slots.setdefault(_parameter(parameter), {})[slot] = key
        return slots

    def value(self, key: str) -> Any:
        if key in self.contents.foreign:
            raise CheckpointError(
                f"The optimizer's {key} is a {self.contents.foreign[key]}, which cannot be reassembled. "
                "Pass --weights-only to go on without the optimizer's state."
            )
        return self.contents.tensors[key].read() if key in self.contents.tensors else self.contents.values[key]()

    def groups(self) -> list[dict[str, Any]]:
        with parsing(self.contents.place):
            if (whole := f"{self.root}param_groups") in self.contents.values:
                groups = [dict(group) for group in self.value(whole)]
            else:
                groups = self._unflatten_groups()
            return [group | {"params": [_parameter(name) for name in group.get("params", [])]} for group in groups]

    def _unflatten_groups(self) -> list[dict[str, Any]]:
        owners: dict[str, dict[str, Any]] = {}
        for rest, key in self._under("param_groups").items():
            # Old versions of torch flattened lists too, as in `0.betas.1`.
            match = re.fullmatch(r"(\d+)\.(\w+)\.(\d+)|(.+)\.(\w+)", rest)
            assert match is not None
            if match[1]:
                owners.setdefault(match[1], {}).setdefault(match[2], _Items())[int(match[3])] = self.value(key)
            else:
                owners.setdefault(match[4], {})[match[5]] = self.value(key)
        for fields in owners.values():
            fields.update({name: value.listed() for name, value in fields.items() if isinstance(value, _Items)})
        if all(owner.isdigit() for owner in owners):
            return [owners[owner] for owner in sorted(owners, key=int)]
        # Each parameter has its own copy of its group's settings, and equal settings make a group.
        groups: dict[str, dict[str, Any]] = {}
        for name, fields in owners.items():
            fields.pop("param_names", None)
            groups.setdefault(repr(sorted(fields.items())), {**fields, "params": []})["params"].append(name)
        return list(groups.values())


class _Items(dict[int, Any]):
    def listed(self) -> list[Any]:
        return [self[index] for index in sorted(self)]


def _parameter(name: Any) -> Parameter:
    return int(name) if str(name).isdigit() else without_wrappers(str(name))


def read_optimizer(checkpoint: Checkpoint) -> OptimizerState | None:
    if checkpoint.optimizer is None:
        return None
    contents = checkpoint.optimizer()
    roots = sorted(optimizer_roots(contents))
    if len(roots) != 1:
        raise CheckpointError(
            f"{contents.place} holds {len(roots)} optimizers' parameter groups, and exactly one is needed. "
            "Pass --weights-only to go on without the optimizer's state."
        )
    return OptimizerState(contents, roots[0])


def trained_names(checkpoint: Checkpoint) -> list[str] | None:
    """The parameters that the optimizer updated, where its state is readable and has names."""
    try:
        state = read_optimizer(checkpoint)
    except CheckpointError:
        return None  # only a hint is wanted, and a model converts without its optimizer
    names = [name for name in state.slots() if isinstance(name, str)] if state else []
    return names or None


def read_scheduler(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The learning-rate scheduler's state dict, from its own file or from among the model's keys."""
    folder, index = checkpoint.layout.folder, checkpoint.layout.label
    own = [f"scheduler_{index}.bin"] if index.isdigit() and index != "0" else ["scheduler.pt", "scheduler.bin"]
    if name := next((name for name in own if (folder / name).is_file()), None):
        with parsing(folder / name):
            return dict(plain(Archive(folder / name).root))
    extra = [folder / name for name in folder.files() if re.fullmatch(r"extra_state_.*_rank_0\.pt", name)]
    values = (read_torch_files(extra[:1]) if extra else checkpoint.contents).values
    found = (re.fullmatch(r"(?:\w+\.)?(?:lr_)?scheduler\.(\w+)", key) for key in values)
    return {match[1]: values[match[0]]() for match in found if match} or None
