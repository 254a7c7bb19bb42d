"""An optimizer's saved state, from any of the shapes that trainers flatten it into."""

from dataclasses import dataclass
from typing import Any

from fsdp_convert.checkpoint.checkpoint import Checkpoint, without_wrappers
from fsdp_convert.checkpoint.training_state import optimizer_roots
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.contents import Contents
from fsdp_convert.formats.damage import parsing

Parameter = str | int  # its name, or its position where the optimizer kept no names
Group = dict[str, Any]  # its settings, and its members under `params`


def refusal(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer's state cannot be reassembled: {reason}. Pass --weights-only to go on without it."
    )


def nested(fields: dict[str, Any]) -> dict[str, Any]:
    """Undo the flattening of dicts and lists to dotted keys, such as `betas.1`."""
    result: dict[str, Any] = {}
    inner: dict[str, dict[str, Any]] = {}
    for key, value in fields.items():
        first, dot, rest = key.partition(".")
        if dot:
            inner.setdefault(first, {})[rest] = value
        else:
            result[key] = value
    for first, own in inner.items():
        items = nested(own)
        positions = [str(position) for position in range(len(items))]
        result[first] = [items[position] for position in positions] if items.keys() == set(positions) else items
    return result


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
            parameter = self._owner(key) or rest.rpartition(".")[0]
            slots.setdefault(_parameter(parameter), {})[rest.removeprefix(f"{parameter}.")] = key
        return slots

    def _owner(self, key: str) -> str | None:
        """A slot can be a dict or a list, and then only the nesting tells where the parameter's name ends."""
        path = [str(step) for step in self.contents.path(key)]
        depths = range(1, len(path) - 1)
        return next((path[depth] for depth in depths if ".".join(path[:depth]) == f"{self.root}state"), None)

    def value(self, key: str) -> Any:
        if key in self.contents.foreign:
            raise refusal(f"{key} is a {self.contents.foreign[key]}, not a plain tensor")
        return self.contents.tensors[key].read() if key in self.contents.tensors else self.contents.values[key]()

    def groups(self) -> list[Group]:
        with parsing(self.contents.place):
            if (whole := f"{self.root}param_groups") in self.contents.values:
                groups = [dict(group) for group in self.value(whole)]
            else:
                groups = self._unflatten_groups()
            return [group | {"params": [_parameter(name) for name in group.get("params", [])]} for group in groups]

    def _unflatten_groups(self) -> list[Group]:
        fields = {rest: self.value(key) for rest, key in self._under("param_groups").items()}
        if all(rest.partition(".")[0].isdigit() for rest in fields):
            return [group for _, group in sorted(nested(fields).items(), key=lambda item: int(item[0]))]
        # torchtitan gives each parameter its own copy of its group's settings, so equal settings make a group.
        settings: dict[str, dict[str, Any]] = {}
        for rest, value in fields.items():
            name, _, field = rest.rpartition(".")
            if field != "param_names":
                settings.setdefault(name, {})[field] = value
        groups: dict[str, Group] = {}
        for name, own in settings.items():
            groups.setdefault(repr(sorted(own.items())), {**own, "params": []})["params"].append(name)
        return list(groups.values())


def _parameter(name: Any) -> Parameter:
    return int(name) if str(name).isdigit() else without_wrappers(str(name))


def recorded_names(groups: list[Group]) -> dict[Parameter, str] | None:
    """Since torch 2.6, an optimizer that was given `named_parameters()` keeps the names."""
    if any(len(group.get("param_names", ())) != len(group["params"]) for group in groups):
        return None
    pairs = (pair for group in groups for pair in zip(group["params"], group.get("param_names", ())))
    return {at: without_wrappers(name) for at, name in pairs}


def optimizer_states(checkpoint: Checkpoint) -> list[OptimizerState]:
    if checkpoint.optimizer is None:
        return []
    contents = checkpoint.optimizer()
    return [OptimizerState(contents, root) for root in sorted(optimizer_roots(contents))]


def read_optimizer(checkpoint: Checkpoint) -> OptimizerState | None:
    """The state of the checkpoint's only optimizer, with every tensor readable."""
    if checkpoint.optimizer is None and checkpoint.optimizer_size:
        raise refusal(f"{checkpoint.place} holds it in {checkpoint.writer}'s own layout, without parameter groups")
    if checkpoint.optimizer is None:
        return None
    if len(states := optimizer_states(checkpoint)) != 1:
        raise refusal(f"{checkpoint.place} holds the parameter groups of {len(states)} optimizers, not of one")
    state = states[0]
    state.contents.require(key for key in state.contents.tensors if key.startswith(f"{state.root}state."))
    return state


def trained_names(checkpoint: Checkpoint) -> list[str] | None:
    """The parameters that the optimizer updated, where its state is readable and has names."""
    try:
        state = read_optimizer(checkpoint)
    except CheckpointError:
        return None  # only a hint is wanted, and a model converts without its optimizer
    names = [name for name in state.slots() if isinstance(name, str)] if state else []
    return names or None
