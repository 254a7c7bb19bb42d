"""The plan of a checkpoint from which training continues on other hardware."""

import json
import re
from typing import Any

import torch

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, UNNAMED, lora_part
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.trainers import ACCELERATE, TRANSFORMERS_TRAINER
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.releases import installed
from fsdp_convert.messages import some
from fsdp_convert.options import ResumeOptions
from fsdp_convert.plan.copying import json_bytes
from fsdp_convert.plan.model import peft_files
from fsdp_convert.plan.plan import Plan, TensorFile
from fsdp_convert.plan.safetensors_layout import extra_files, safetensors_file
from fsdp_convert.plan.side_files import model_files
from fsdp_convert.plan.tokenizer import TokenizerChoice
from fsdp_convert.plan.torch_layout import torch_file
from fsdp_convert.reports import Notes
from fsdp_convert.resume.optimizer_files import GROUPS_FILE, Loader, plan_optimizer
from fsdp_convert.resume.parameters import Parameters, Spellings
from fsdp_convert.resume.usage import usage_lines
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.lazy import Lazy, main_dtype

_COPIED = re.compile(
    r"custom_checkpoint_\d+\.pkl|scaler\.pt|trainer_state\.json|rng_state\.pth|random_states_0\.pkl"
    r"|sampler(_\d+)?\.bin|scheduler_\d+\.bin"
)


def plan_resume(skeleton: Skeleton, options: ResumeOptions) -> Plan:
    checkpoint, notes = skeleton.checkpoint, skeleton.notes
    by_trainer = checkpoint.trainer is TRANSFORMERS_TRAINER
    target = options.target or ("trainer" if by_trainer else "accelerate")
    loader = Loader(target, is_trainer=target == "trainer" or (target == "fsdp" and by_trainer))
    if (skeleton.adapter and skeleton.adapter.is_prompt) or skeleton.architecture.chain:
        raise ModelError(f"{checkpoint.place} holds more than its model's class can resume. Pass --raw.")
    parameters = Parameters(skeleton)
    weights = _weights_file(checkpoint, parameters, loader, notes)
    dtype = main_dtype(entry.tensor for entry in weights.entries)
    tensor_files, files = [weights, *extra_files(skeleton.extras.files)], _side_files(skeleton, options, dtype)
    if skeleton.adapter and target != "trainer":
        tensor_files.append(peft_files(skeleton, skeleton.adapter.tensors)[0])
    optimizer = None if options.weights_only else plan_optimizer(Spellings(parameters, options), loader)
    if optimizer is None:
        notes.add("note", "no-optimizer", "without the optimizer's state, its moments and the schedule start afresh")
    else:
        tensor_files += filter(None, (optimizer.optimizer, optimizer.scheduler))
        files |= {GROUPS_FILE: json.dumps(optimizer.names, indent=2).encode()} if optimizer.names else {}
    if loader.is_trainer:
        step = optimizer.step if optimizer else checkpoint.step or 0
        _add_trainer_state(files, step, notes)
    _report_limits(checkpoint, bool(optimizer and optimizer.scheduler) and not loader.is_trainer, notes)
    usage = usage_lines(parameters, weights.path, optimizer, loader)
    return Plan("resume", skeleton, tuple(tensor_files), files, skeleton.skipped, dtype, usage=usage)


def _add_trainer_state(files: dict[str, Any], step: int, notes: Notes) -> None:
    """Trainer fails on a state that has no batch size, so one that is made up here holds Trainer's default."""
    is_made_up = "trainer_state.json" not in files
    files.setdefault("trainer_state.json", json_bytes({"global_step": step, "train_batch_size": 8}))
    if installed("transformers") < (5, 6):  # its Trainer takes the batch size from trainer_state.json
        notes.add(
            "warning" if is_made_up else "note",
            "batch-size-from-state",
            "the installed Trainer takes its batch size from train_batch_size in trainer_state.json, whatever its "
            f"arguments say. {'That is unknown and written as 8: correct it' if is_made_up else 'Change it'} there",
        )


def _weights_file(checkpoint: Checkpoint, parameters: Parameters, loader: Loader, notes: Notes) -> TensorFile:
    """Under the names in memory, with every tied alias."""
    skeleton = parameters.skeleton
    if skeleton.adapter and loader.target == "trainer":
        return peft_files(skeleton, skeleton.adapter.tensors)[0]
    if skeleton.adapter:
        state = _peft_state(checkpoint, parameters, loader, notes)
    else:
        state = {name: skeleton.weights[name] for name in parameters.state if name in skeleton.weights}
    labels = {state[name]: name for name in parameters.shapes if name in state and not parameters.is_raw}
    if loader.target == "trainer":
        return safetensors_file("model.safetensors", state, labels)
    return torch_file("pytorch_model_fsdp.bin" if loader.target == "fsdp" else "pytorch_model.bin", state, labels)


def _peft_state(checkpoint: Checkpoint, parameters: Parameters, loader: Loader, notes: Notes) -> dict[str, Lazy]:
    from fsdp_convert.libraries.peft.model import load_adapter, whole_state

    skeleton, adapter = parameters.skeleton, parameters.skeleton.adapter
    assert adapter is not None
    if loader.is_trainer:
        notes.add(
            "note",
            "load-adapter-first",
            "load the adapter from this folder, as shown: FSDP1 and older versions of accelerate name its tensors "
            "otherwise, and would skip those of pytorch_model_fsdp.bin without a word",
        )
        return load_adapter(parameters.model, adapter.tensors).tensors
    skeleton.require_frozen_weights("a whole state dict")
    state, others = whole_state(parameters.model, skeleton.weights, adapter.tensors), set()
    for key, tensor in checkpoint.tensors.items():
        if key.startswith(skeleton.prefix) and (part := lora_part(key)) and part[0] not in (UNNAMED, adapter.name):
            state[PEFT_PREFIX + key.removeprefix(skeleton.prefix)] = tensor
            others.add(part[0])
    if others:
        notes.add(
            "note",
            "add-other-adapters",
            f"loading is strict, so add the other adapters first, as training did: {some(sorted(others))}",
        )
    return state


def _side_files(skeleton: Skeleton, options: ResumeOptions, dtype: torch.dtype | None) -> dict[str, bytes]:
    if skeleton.adapter:
        files = TokenizerChoice(skeleton, options.tokenizer, is_for_inference=False).choose(from_base=False).files
        files |= peft_files(skeleton, {})[1]
    else:
        files = model_files(skeleton, options.tokenizer, dtype, is_for_inference=False)
    folder = skeleton.checkpoint.layout.folder
    return files | {name: (folder / name).read() for name in folder.files() if _COPIED.fullmatch(name)}


def _report_limits(checkpoint: Checkpoint, has_prepared_scheduler: bool, notes: Notes) -> None:
    if checkpoint.other_models:
        notes.add(
            "warning",
            "one-model-resumed",
            f"only model {checkpoint.layout.label} is carried over; --select prepares another",
        )
    # A FULL_STATE_DICT save shows its ranks only in their random states.
    random_states = [
        name for name in checkpoint.layout.folder.files() if re.match(r"(rng_state|random_states)_\d", name)
    ]
    if (ranks := max(checkpoint.contents.world_size, len(random_states))) == 1:
        return
    notes.add("note", "random-state-dropped", "not carried over: each rank's random state, and the order of the data")
    batch = checkpoint.sidecars.json("trainer_state.json").get("train_batch_size")
    samples = batch * ranks if isinstance(batch, int) else f"{ranks} x the old batch size"
    notes.add(
        "note",
        "global-batch",
        f"for the same global batch: devices x batch size = {samples}, or make up the rest in accumulation steps",
    )
    if has_prepared_scheduler and checkpoint.trainer is ACCELERATE:
        notes.add(
            "note",
            "scheduler-pace",
            f"accelerate steps a prepared scheduler once for each process: on other than {ranks}, its pace changes",
        )
