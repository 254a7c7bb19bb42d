"""The plan of a checkpoint from which training continues on other hardware."""

import re
from typing import Any

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, UNNAMED, lora_part
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.optimizer import read_optimizer, read_scheduler
from fsdp_convert.errors import CheckpointError
from fsdp_convert.findings import Notes
from fsdp_convert.options import ResumeOptions
from fsdp_convert.plan.model import adapter_files, base_loading_lines, extra_sinks
from fsdp_convert.plan.plan import Plan, Sink
from fsdp_convert.plan.safetensors_sink import safetensors_sink
from fsdp_convert.plan.torch_sink import torch_sink
from fsdp_convert.skeleton.blueprint import Model
from fsdp_convert.skeleton.config import final_config
from fsdp_convert.skeleton.optimizer import as_trainer_groups, name_state
from fsdp_convert.skeleton.side_files import json_bytes, tokenizer_files
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import dtype_name
from fsdp_convert.tensors.lazy import Lazy, main_dtype

_COPIED = re.compile(
    r"custom_checkpoint_\d+\.pkl|scaler\.pt|trainer_state\.json|rng_state\.pth|random_states_0\.pkl|(sampler|scheduler_\d+)(_\d+)?\.bin"
)


def default_target(checkpoint: Checkpoint) -> str:
    return "trainer" if checkpoint.writer == "Trainer" else "accelerate"


def _peft_state(checkpoint: Checkpoint, skeleton: Skeleton, model: Model, adapter_only: bool) -> dict[str, Lazy]:
    from fsdp_convert.skeleton.peft_model import load_adapter, whole_state

    assert skeleton.adapter is not None
    if adapter_only:
        return load_adapter(model, skeleton.adapter.tensors).tensors
    skeleton.require_frozen_weights("a whole state dict")
    state = whole_state(model, skeleton.weights, skeleton.adapter.tensors)
    for key, tensor in checkpoint.tensors.items():
        if (
            key.startswith(skeleton.prefix)
            and (part := lora_part(key))
            and part[0] not in (UNNAMED, skeleton.adapter.name)
        ):
            state[PEFT_PREFIX + key.removeprefix(skeleton.prefix)] = (
                tensor  # a strict load wants the other adapters too
            )
    return state


def _weights(checkpoint: Checkpoint, skeleton: Skeleton, model: Model, target: str) -> tuple[Sink, dict[str, bytes]]:
    if skeleton.adapter and target == "trainer":
        return adapter_files(skeleton, skeleton.adapter.tensors)
    if skeleton.adapter:
        state = _peft_state(checkpoint, skeleton, model, target == "fsdp" and checkpoint.writer == "Trainer")
        files = adapter_files(skeleton, {})[1]
    else:
        state = {name: skeleton.weights[name] for name in model.state_dict() if name in skeleton.weights}
        files = {"config.json": json_bytes(final_config(skeleton.blueprint, main_dtype(state.values())))}
    parameters = {state[name]: name for name, _ in model.named_parameters() if name in state}
    if target == "trainer":
        return safetensors_sink("model.safetensors", state, parameters), files
    return torch_sink("pytorch_model_fsdp.bin" if target == "fsdp" else "pytorch_model.bin", state, parameters), files


def _optimizer(
    checkpoint: Checkpoint, skeleton: Skeleton, model: Model, target: str, by_trainer: bool, notes: Notes
) -> tuple[Sink, list[dict[str, Any]]]:
    if (saved := read_optimizer(checkpoint)) is None:
        raise CheckpointError(
            f"{checkpoint.place} holds no optimizer state. Copy its optimizer files beside the model's, or pass "
            "--weights-only to go on with a fresh optimizer."
        )
    named = name_state(saved, checkpoint, skeleton, model, notes)
    groups = as_trainer_groups(named, model, notes) if by_trainer else named.groups
    order = [name for group in groups for name in group["params"]]
    key = {name: name if target == "fsdp" else position for position, name in enumerate(order)}
    document = {
        "state": {key[name]: named.state[name] for name in order if name in named.state},
        "param_groups": [group | {"params": [key[name] for name in group["params"]]} for group in groups],
    }
    names = {
        value: f"{slot} of {name}"
        for name, own in named.state.items()
        for slot, value in own.items()
        if isinstance(value, Lazy)
    }
    return torch_sink("optimizer.pt" if target == "trainer" else "optimizer.bin", document, names), groups


def _scheduler(
    checkpoint: Checkpoint, groups: list[dict[str, Any]], by_trainer: bool, notes: Notes
) -> dict[str, Any] | None:
    state = read_scheduler(checkpoint)
    if state is None and by_trainer:  # without one, Trainer would skip the optimizer's state in silence
        notes.add("warning", "the checkpoint has no scheduler state; the schedule is placed by the step number alone")
        step = checkpoint.step or 0
        state = {"last_epoch": step, "_step_count": step + 1, "base_lrs": [], "_last_lr": [], "lr_lambdas": []}
    if state is None or len(state.get("base_lrs", groups)) == len(groups):
        return state
    rates = {
        "base_lrs": [group.get("initial_lr", group.get("lr")) for group in groups],
        "_last_lr": [group.get("lr") for group in groups],
    }
    return state | rates | ({"lr_lambdas": [None] * len(groups)} if "lr_lambdas" in state else {})


def _usage(skeleton: Skeleton, target: str, by_trainer: bool) -> list[str]:
    dtype = main_dtype(skeleton.weights.values())
    lines = base_loading_lines(skeleton, f", dtype={dtype_name(dtype)!r}" if dtype else "")
    if skeleton.adapter and target == "trainer":
        lines.append(
            f"model = peft.PeftModel.from_pretrained(model, {{output}}, {skeleton.adapter.name!r}, is_trainable=True)"
        )
    elif skeleton.adapter:
        lines.append("config = peft.PeftConfig.from_pretrained({output}); config.inference_mode = False")
        lines.append(f"model = peft.get_peft_model(model, config, {skeleton.adapter.name!r})")
    if target == "fsdp":
        lines.append('# launch with FSDP and state_dict_type "FULL_STATE_DICT"')
    if by_trainer:
        return [*lines, "transformers.Trainer(model, args, ...).train(resume_from_checkpoint={output})"]
    return [
        *lines,
        "model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)",
        "accelerator.load_state({output})",
    ]


def _report_limits(checkpoint: Checkpoint, notes: Notes) -> None:
    ranks = max(
        checkpoint.contents.world_size,
        sum(bool(re.match(r"(rng_state|random_states)_\d", name)) for name in checkpoint.layout.folder.files()),
    )
    batch = checkpoint.records.json("trainer_state.json").get("train_batch_size")
    product = f"{batch * ranks} x" if isinstance(batch, int) else f"{ranks} x the old batch size x"
    if ranks > 1:
        notes.add(
            "note",
            "each rank's random state does not carry over, and the order of the data changes with the number of ranks",
        )
        notes.add(
            "note",
            "the global batch is unchanged if devices x batch size x accumulation steps = "
            f"{product} the old accumulation steps",
        )
    if checkpoint.other_models:
        notes.add("warning", f"only model {checkpoint.layout.label} is carried over; --select prepares another")


def plan_resume(checkpoint: Checkpoint, skeleton: Skeleton, options: ResumeOptions, notes: Notes) -> Plan:
    target, model = options.target or default_target(checkpoint), skeleton.model
    by_trainer = target == "trainer" or (target == "fsdp" and checkpoint.writer == "Trainer")
    if skeleton.adapter:
        from fsdp_convert.skeleton.peft_model import wrap

        model = wrap(skeleton.blueprint.build(), skeleton.adapter.config, skeleton.adapter.name)
    weights, files = _weights(checkpoint, skeleton, model, target)
    sinks, folder = [weights, *extra_sinks(skeleton)], checkpoint.layout.folder
    if options.weights_only:
        notes.add("note", "without the optimizer's state, its moments and the schedule start afresh")
    else:
        optimizer, groups = _optimizer(checkpoint, skeleton, model, target, by_trainer, notes)
        sinks.append(optimizer)
        if (schedule := _scheduler(checkpoint, groups, by_trainer, notes)) is not None:
            sinks.append(torch_sink("scheduler.pt" if by_trainer else "scheduler.bin", schedule, {}))
    files |= tokenizer_files(skeleton, checkpoint, options.tokenizer, notes, from_base=False)
    files |= {name: (folder / name).read() for name in folder.files() if _COPIED.fullmatch(name)}
    if by_trainer and "trainer_state.json" not in files:
        files["trainer_state.json"] = json_bytes({"global_step": checkpoint.step or 0})
    _report_limits(checkpoint, notes)
    written = {node for sink in sinks for entry in sink.entries for node in entry.tensor.nodes()}
    stored = checkpoint.contents.tensors | checkpoint.tensors
    unused = {key: reason for key, reason in skeleton.unused.items() if stored.get(key) not in written}
    dtype = main_dtype(entry.tensor for entry in weights.entries)
    return Plan("resume", tuple(sinks), files, unused, dtype, usage=_usage(skeleton, target, by_trainer))
