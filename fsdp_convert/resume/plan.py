"""The plan of a checkpoint from which training continues on other hardware."""

import json
import re

import torch

from fsdp_convert.checkpoint.adapters import PEFT_PREFIX, UNNAMED, lora_part
from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.layouts import is_export
from fsdp_convert.checkpoint.trainers import ACCELERATE, TRANSFORMERS_TRAINER, VERL
from fsdp_convert.errors import ModelError
from fsdp_convert.libraries.releases import installed
from fsdp_convert.messages import some
from fsdp_convert.options import ResumeOptions
from fsdp_convert.plan.copying import Files, json_bytes
from fsdp_convert.plan.dcp_layout import dcp_files
from fsdp_convert.plan.model import peft_files
from fsdp_convert.plan.plan import Plan, TensorFile
from fsdp_convert.plan.safetensors_layout import extra_files, safetensors_file
from fsdp_convert.plan.side_files import model_files
from fsdp_convert.plan.tokenizer import TokenizerChoice
from fsdp_convert.plan.torch_layout import torch_file
from fsdp_convert.reports import Notes
from fsdp_convert.resume.optimizer_files import GROUPS_FILE, Loader, OptimizerPlan, plan_optimizer
from fsdp_convert.resume.parameters import Parameters, Spellings
from fsdp_convert.resume.usage import WEIGHTS, usage_lines
from fsdp_convert.resume.verl import refuse_other_layouts, verl_files
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.lazy import Lazy, main_dtype

_COPIED = re.compile(
    r"custom_checkpoint_\d+\.pkl|scaler\.pt|trainer_state\.json|rng_state\.pth|random_states_0\.pkl"
    r"|sampler(_\d+)?\.bin|scheduler_\d+\.bin"
)
# Trainer fails on loading a state without a batch size, and on saving one that does not list a stateful callback.
_TRAINER_DEFAULTS = {
    "train_batch_size": 8,
    **dict.fromkeys(("save_steps", "eval_steps", "logging_steps"), 500),
    "stateful_callbacks": {"TrainerControl": {}, "EarlyStoppingCallback": []},
}


def plan_resume(skeleton: Skeleton, options: ResumeOptions) -> Plan:
    checkpoint, notes = skeleton.checkpoint, skeleton.notes
    loader = _loader(checkpoint, options.target)
    if (skeleton.adapter and skeleton.adapter.is_prompt) or skeleton.architecture.chain:
        raise ModelError(f"{checkpoint.place} holds more than its model's class can resume. Pass --raw.")
    if loader.trainer is VERL:
        refuse_other_layouts(skeleton, options)
    parameters = Parameters(skeleton)
    weights = _weights(parameters, loader)
    dtype = main_dtype(dict.fromkeys(weights.values()))
    files, optimizer = _side_files(skeleton, options, dtype), None
    if options.weights_only or _is_model_folder(checkpoint):
        notes.add("note", "no-optimizer", "without the optimizer's state, its moments and the schedule start afresh")
    else:
        optimizer = plan_optimizer(Spellings(parameters, options), loader)
    if loader.trainer is VERL:
        assert options.world_size is not None
        tensor_files, files = verl_files(parameters, weights, optimizer, files, options.world_size)
    else:
        tensor_files, indexes = _tensor_files(parameters, weights, optimizer, loader)
        files |= indexes | _training_state(checkpoint, optimizer, loader, notes)
    tensor_files += extra_files(skeleton.extras.files)
    usage = usage_lines(parameters, optimizer, loader)
    return Plan("resume", skeleton, tuple(tensor_files), files, skeleton.skipped, dtype, usage=usage)


def _loader(checkpoint: Checkpoint, target: str | None) -> Loader:
    """Trainer and accelerate share their file names under FSDP, but not their groups or their names for an adapter."""
    by_trainer = checkpoint.trainer is TRANSFORMERS_TRAINER
    target = target or ("trainer" if by_trainer else "accelerate")
    likely = TRANSFORMERS_TRAINER if by_trainer or (target == "dcp" and _is_model_folder(checkpoint)) else ACCELERATE
    return Loader(target, {"trainer": TRANSFORMERS_TRAINER, "accelerate": ACCELERATE, "verl": VERL}.get(target, likely))


def _is_model_folder(checkpoint: Checkpoint) -> bool:
    """Whether it is what `save_pretrained` writes, and no step of a run that has lost its optimizer."""
    is_step = checkpoint.step is not None or checkpoint.trainer is ACCELERATE or checkpoint.optimizer is not None
    return not is_step and is_export(checkpoint.layout.folder)


def _tensor_files(
    parameters: Parameters, weights: dict[str, Lazy], optimizer: OptimizerPlan | None, loader: Loader
) -> tuple[list[TensorFile], Files]:
    """The weights, the optimizer and the scheduler under the loader's file names, and the indexes of DCP folders."""
    skeleton, target = parameters.skeleton, loader.target
    labels = {weights[name]: name for name in parameters.shapes if name in weights and not parameters.is_raw}
    files: list[TensorFile] = []
    indexes: Files = {}
    if target == "dcp":
        files, indexes = dcp_files(WEIGHTS[target], {"model": weights}, labels)
    elif target != "trainer":
        files.append(torch_file(WEIGHTS[target], weights, labels))
    elif not skeleton.adapter:
        files.append(safetensors_file(WEIGHTS[target], weights, labels))
    if skeleton.adapter:
        files.append(peft_files(skeleton, skeleton.adapter.tensors)[0])
    if optimizer and target == "dcp":
        shards, index = dcp_files("optimizer_0", {"optimizer": optimizer.state}, optimizer.labels)
        files, indexes = files + shards, indexes | index
    elif optimizer:
        name = "optimizer.pt" if target == "trainer" else "optimizer.bin"
        files.append(torch_file(name, optimizer.state, optimizer.labels))
    if optimizer:
        # Both Trainer and accelerate may load DCP, and Trainer skips the optimizer unless it finds its scheduler.
        schedules = {"scheduler.pt": optimizer.entry, "scheduler.bin": optimizer.schedule} if target == "dcp" else {}
        schedules["scheduler.pt" if loader.is_trainer else "scheduler.bin"] = optimizer.schedule
        files += [torch_file(name, state, {}) for name, state in schedules.items() if state is not None]
    return files, indexes


def _training_state(checkpoint: Checkpoint, optimizer: OptimizerPlan | None, loader: Loader, notes: Notes) -> Files:
    """The small files that Trainer and accelerate resume from."""
    folder = checkpoint.layout.folder
    files = {name: (folder / name).read() for name in folder.files() if _COPIED.fullmatch(name)}
    if optimizer and optimizer.names:
        files[GROUPS_FILE] = json.dumps(optimizer.names, indent=2).encode()
    if loader.is_trainer or loader.target == "dcp":
        _add_trainer_state(files, optimizer.step if optimizer else checkpoint.step or 0, loader, notes)
    _report_limits(checkpoint, bool(optimizer and optimizer.schedule) and not loader.is_trainer, notes)
    return files


def _add_trainer_state(files: Files, step: int, loader: Loader, notes: Notes) -> None:
    if is_made_up := "trainer_state.json" not in files:
        files["trainer_state.json"] = json_bytes({"global_step": step} | _TRAINER_DEFAULTS)
        notes.add(
            "note",
            "intervals-from-state",
            "Trainer takes save_steps, eval_steps and logging_steps from trainer_state.json, whatever its arguments "
            "say. They are written as 500: change them there",
        )
    if installed("transformers") < (5, 6):  # its Trainer takes the batch size from trainer_state.json
        notes.add(
            "warning" if is_made_up and loader.is_trainer else "note",
            "batch-size-from-state",
            "the installed Trainer takes its batch size from train_batch_size in trainer_state.json, whatever its "
            f"arguments say. {'That is unknown and written as 8: correct it' if is_made_up else 'Change it'} there",
        )


def _weights(parameters: Parameters, loader: Loader) -> dict[str, Lazy]:
    """Under the names that the loader asks for, with every tied alias."""
    skeleton, adapter = parameters.skeleton, parameters.skeleton.adapter
    checkpoint, notes = skeleton.checkpoint, skeleton.notes
    if adapter is None:
        return {name: skeleton.weights[name] for name in parameters.state if name in skeleton.weights}
    if loader.target == "trainer":
        return adapter.tensors
    from fsdp_convert.libraries.peft.model import load_adapter, whole_state

    if loader.is_trainer and loader.target == "dcp":
        whole = whole_state(parameters.model, skeleton.weights, adapter.tensors)
        return _embedding_layers(skeleton, whole, adapter.name) | adapter.tensors
    if loader.is_trainer:
        notes.add(
            "note",
            "load-adapter-first",
            "FSDP1 and older versions of accelerate name an adapter's tensors otherwise, and would skip those of "
            "pytorch_model_fsdp.bin without a word: load the adapter from this folder first, or use --for dcp",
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


def _embedding_layers(skeleton: Skeleton, whole: dict[str, Lazy], adapter_name: str) -> dict[str, Lazy]:
    """Trainer asks for all that PEFT would save, which includes the embeddings that were resized or adapted."""
    layers = [PEFT_PREFIX + name.removesuffix("weight") for name in skeleton.architecture.embeddings if name]
    saved = tuple(layer for layer in layers if skeleton.is_resized or f"{layer}base_layer.weight" in whole)
    return {
        ".".join(part for part in key.split(".") if part != adapter_name): tensor
        for key, tensor in whole.items()
        if key.startswith(saved)
    }


def _side_files(skeleton: Skeleton, options: ResumeOptions, dtype: torch.dtype | None) -> Files:
    if skeleton.adapter is None:
        return model_files(skeleton, options.tokenizer, dtype, is_for_inference=False)
    files = TokenizerChoice(skeleton, options.tokenizer, is_for_inference=False).choose(from_base=False).files
    return files | peft_files(skeleton, {})[1]


def _report_limits(checkpoint: Checkpoint, has_prepared_scheduler: bool, notes: Notes) -> None:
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
