"""What an optimizer's state shows about the stored weights: which were trained, and which are to be evaluated."""

import re

from fsdp_convert.checkpoint.adapters import adapter_names
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.file_names import is_derived_copy
from fsdp_convert.checkpoint.optimizer import Group, OptimizerState, Parameter, optimizer_states, recorded_names
from fsdp_convert.errors import CheckpointError
from fsdp_convert.formats.damage import parsing
from fsdp_convert.formats.torch_files import read_unsharded
from fsdp_convert.messages import counted
from fsdp_convert.reports import Notes
from fsdp_convert.skeleton.key_mappings.patterns import prefixes_of
from fsdp_convert.skeleton.prefixes import model_prefixes
from fsdp_convert.storage.store import BLOCK_BYTES
from fsdp_convert.tensors.compare import same_values
from fsdp_convert.tensors.computed import Mean
from fsdp_convert.tensors.lazy import Lazy
from fsdp_convert.tensors.sampling import sample

# Every schedule-free optimizer keeps a slot `z` for each parameter. In an index, pickle's MEMOIZE follows the key.
_Z_IN_INDEX = re.compile(rb"\.z\x94")
_Z_KEY = re.compile(r"(.*\.)?state\..+\.z")

Term = tuple[Lazy, float]  # a tensor of the optimizer's, and its share in a weighted mean with the stored weight


def trained_tensors(checkpoint: Checkpoint) -> set[Lazy] | None:
    """The stored tensors that an optimizer updates. None if there is no state, or it cannot be matched to them."""
    try:
        matches = [_stored_keys(checkpoint, state) for state in optimizer_states(checkpoint)]
    except CheckpointError:
        return None  # a model converts without its optimizer
    if not matches or not all(matches):
        return None
    keys = [key for models in matches for model in models.values() for key in model.values()]
    return {node for key in keys for node in checkpoint.tensors[key].nodes()}


def _stored_keys(checkpoint: Checkpoint, state: OptimizerState) -> dict[str, dict[Parameter, str]]:
    """The key of each of an optimizer's parameters, under each prefix at which the checkpoint has their names."""
    groups = state.groups()
    members = [*dict.fromkeys([*(member for group in groups for member in group["params"]), *state.slots()])]
    has_names = all(isinstance(member, str) for member in members)
    if not (names := {member: str(member) for member in members} if has_names else recorded_names(groups)):
        return _by_position(checkpoint, state, groups)
    # Trainer strips an adapter's name from the weights' keys, but not from the optimizer's.
    adapters = "|".join(map(re.escape, {"default", *filter(None, adapter_names(list(names.values())))}))
    adapter = re.compile(rf"(?<=magnitude_vector)\.({adapters})\.weight|\.(modules_to_save\.)?({adapters})(?=\.|$)")
    # The optimizer may have been built on a wrapper around the model that was saved.
    first, last = min(names.values()), max(names.values())
    for wrapper in filter(last.startswith, prefixes_of(first)):
        known = {name.removeprefix(wrapper): member for member, name in names.items()}
        known = {adapter.sub("", name): member for name, member in known.items()} | known
        if prefixes := model_prefixes(checkpoint.tensors, (), known):
            return {
                prefix: {member: key for name, member in known.items() if (key := prefix + name) in checkpoint.tensors}
                for prefix in prefixes
            }
    return {}


def _by_position(checkpoint: Checkpoint, state: OptimizerState, groups: list[Group]) -> dict[str, dict[Parameter, str]]:
    """State without names has the order of the state dict, if it is one group with all its tensors' shapes."""
    if len(groups) != 1 or not checkpoint.contents.keeps_order:
        return {}
    floats = {key: tensor for key, tensor in checkpoint.tensors.items() if tensor.dtype.is_floating_point}
    twins = _equal_tensors({key: tensor for key, tensor in floats.items() if len(tensor.shape) > 1})
    aliases = {key for keys in twins for key in keys[1:]}
    keys, members = [key for key in floats if key not in aliases], groups[0]["params"]
    if len(keys) != len(members):
        return {}
    matched, tensors = dict(zip(members, keys)), state.contents.tensors
    slots = [(member, tensors[key]) for member, own in state.slots().items() for key in own.values() if key in tensors]
    match = (member in matched and slot.shape in ((), floats[matched[member]].shape) for member, slot in slots)
    return {"": matched} if all(match) else {}


def _equal_tensors(tensors: dict[str, Lazy]) -> list[list[str]]:
    """The keys, in groups of equal values. A tied weight is stored under each of its names."""
    by_sample: dict[object, list[list[str]]] = {}
    for key, tensor in tensors.items():
        groups = by_sample.setdefault((tensor.shape, sample(tensor, limit=64).numpy().tobytes()), [])
        if group := next((group for group in groups if same_values(tensors[group[0]], tensor)), None):
            group.append(key)
        else:
            groups.append([key])
    return [group for groups in by_sample.values() for group in groups]


def evaluation_weights(checkpoint: Checkpoint, notes: Notes) -> dict[str, Lazy]:
    """The checkpoint's tensors as a schedule-free optimizer's `eval()` would leave them. Under others, as they are.

    Such an optimizer trains with a point y between its average x and its iterate z, and only x is meant to be used.
    """
    if is_derived_copy(checkpoint.layout.label) or not _may_be_schedule_free(checkpoint):
        return checkpoint.tensors
    terms: dict[str, Term] = {}
    try:
        for state in optimizer_states(checkpoint):
            terms |= _terms(checkpoint, state)
    except CheckpointError as error:
        raise CheckpointError(
            f"{checkpoint.place} was trained by a schedule-free optimizer, whose weights for evaluation cannot be "
            f"computed: {str(error).rstrip('.')}. Resume, call optimizer.eval() and save the model again. If this save "
            "was made after eval(), convert a copy of it without the optimizer's state."
        ) from error
    if not terms:
        return checkpoint.tensors
    notes.add(
        "note",
        "schedule-free",
        f"computed the schedule-free optimizer's evaluation weights for {counted(len(terms), 'tensor')}",
    )
    # The optimizer knows a tied weight by one name only.
    tensors = checkpoint.tensors
    shapes = {tensors[key].shape for key in terms} & {tensors[key].shape for key in tensors.keys() - terms.keys()}
    for keys in _equal_tensors({key: tensor for key, tensor in tensors.items() if tensor.shape in shapes}):
        if known := [terms[key] for key in keys if key in terms]:
            terms = dict.fromkeys(keys, known[0]) | terms
    return tensors | {key: Mean([tensors[key], other], [1 - share, share]) for key, (other, share) in terms.items()}


def _may_be_schedule_free(checkpoint: Checkpoint) -> bool:
    """This runs on every conversion, so it reads little: parsing a large optimizer's index would take long."""
    files = checkpoint.optimizer_files
    try:
        if index := next((file for file in files if file.name.endswith(".metadata")), None):
            starts = range(0, index.size, BLOCK_BYTES)
            return any(_Z_IN_INDEX.search(index.read(at, min(BLOCK_BYTES + 2, index.size - at))) for at in starts)
        contents = read_unsharded(files[0]) if files else checkpoint.contents
    except CheckpointError:
        return False  # a model converts without its optimizer
    return any(map(_Z_KEY.fullmatch, [*contents.paths, *contents.tensors]))


def _terms(checkpoint: Checkpoint, state: OptimizerState) -> dict[str, Term]:
    """What turns y into x, for each stored key that this optimizer left at y."""
    slots, moves = state.slots(), {}
    with parsing(state.contents.place):
        for group in (group for group in state.groups() if "weight_sum" in group):
            for member in group["params"]:
                if "z" in slots.get(member, {}) and (move := _move_in_eval(group, slots[member])):
                    moves[member] = move
    if not moves:
        return {}
    models = _stored_keys(checkpoint, state)
    trained = [keys for prefix, keys in models.items() if not is_derived_copy(prefix)] or [*models.values()]
    if len(trained) != 1:
        raise CheckpointError("its state does not show which stored tensor each of its parameters is")
    state.contents.require(slot for slot, _ in moves.values())
    terms = {}
    for member, (slot, share) in moves.items():
        key, other = trained[0].get(member), state.contents.tensors.get(slot)
        if key is None or other is None or other.shape != checkpoint.tensors[key].shape:
            raise CheckpointError(f"no stored tensor has the name and the shape of {slot}")
        terms[key] = (other, share)
    return terms


def _move_in_eval(group: Group, slots: dict[str, str]) -> tuple[str, float] | None:
    """The slot towards which `eval()` moves a parameter, and how far. None if the parameter is x already."""
    if "train_mode" in group and not group["train_mode"]:
        return None
    if "x" in slots:  # the reference implementations keep x itself
        return slots["x"], 1.0
    if "train_mode" in group:
        momentum = group["betas"][0] if "betas" in group else group["momentum"]
        return slots["z"], 1 - 1 / float(momentum)
    if "weight_lr_power" in group:  # the variants that take a closure hold y only within a step
        return None
    raise CheckpointError("ScheduleFreeWrapper saves neither its momentum nor whether it was in train mode")
