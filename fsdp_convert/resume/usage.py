"""The lines of Python that continue a run from a prepared checkpoint. `{output}` stands for its path."""

import torch

from fsdp_convert.checkpoint.checkpoint import Checkpoint
from fsdp_convert.checkpoint.trainers import VERL
from fsdp_convert.plan.usage import base_lines
from fsdp_convert.resume.optimizer_files import GROUPS_FILE, Loader, OptimizerPlan
from fsdp_convert.resume.parameters import Parameters
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.dtypes import named_float
from fsdp_convert.tensors.lazy import main_dtype

WEIGHTS = {
    "trainer": "model.safetensors",
    "accelerate": "pytorch_model.bin",
    "fsdp": "pytorch_model_fsdp.bin",
    "dcp": "pytorch_model_fsdp_0",
}
_STATE_DICT_TYPES = {"fsdp": "FULL_STATE_DICT", "dcp": "SHARDED_STATE_DICT"}
_TRAIN = "trainer.train(resume_from_checkpoint={output})"
_LOAD_STATE = "accelerator.load_state({output})"
_REFERENCE_LOGS = ("rewards/", "kl", "objective/kl")  # how the keys begin that TRL logs for DPO, KTO, GRPO and PPO


def usage_lines(parameters: Parameters, plan: OptimizerPlan | None, loader: Loader) -> list[str]:
    """First how to go on with the training script, which alone knows all of the run, and then how to without it."""
    if loader.trainer is VERL:
        return _verl_lines(plan)
    launch = f"# launch with FSDP, and state_dict_type {_STATE_DICT_TYPES.get(loader.target)}"
    lines = [launch] if loader.loads_by_name else []
    if loader.is_trainer or plan:
        lines.insert(
            0, f"# keep your training script, and pass it this folder: {_TRAIN if loader.is_trainer else _LOAD_STATE}"
        )
        if _has_reference_model(parameters.skeleton.checkpoint):
            return [*lines, "# let it load the model as before, or the trained weights become the reference model"]
        lines.append("# or, without the script, if the loss needs no reference model:")
    return lines + _script_lines(parameters, plan, loader)


def _has_reference_model(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(_REFERENCE_LOGS) for entry in checkpoint.sidecars.log_history() for key in entry)


def _verl_lines(plan: OptimizerPlan | None) -> list[str]:
    return [
        "# keep your training script, with strategy=fsdp2 and fsdp_size=-1, and pass it this folder:",
        "# trainer.resume_mode=resume_path trainer.resume_from_path={output}",
        *([] if plan else ["# and checkpoint.load_contents=[model] for each model"]),
    ]


def _script_lines(parameters: Parameters, plan: OptimizerPlan | None, loader: Loader) -> list[str]:
    weights = f"{{output}} + '/{WEIGHTS[loader.target]}'"
    read_weights = f"torch.load({weights}, mmap=True)"
    lines = _model_lines(parameters.skeleton, read_weights, loader)
    if plan and plan.names:
        lines += _group_lines(plan.names, plan.is_default, parameters)
    if loader.is_trainer:
        return lines + _trainer_lines(plan is None or plan.is_default)
    if plan:
        return lines + _accelerator_lines(plan)
    # `load_state` would want a file for the optimizer.
    if loader.target == "dcp":
        return [*lines, f"torch.distributed.checkpoint.load({{'model': model.state_dict()}}, checkpoint_id={weights})"]
    return [*lines, f"model.load_state_dict({read_weights})"] if _starts_untrained(parameters.skeleton) else lines


def _trained_dtype(skeleton: Skeleton) -> torch.dtype | None:
    """Frozen weights that come from the base are in the base's dtype, which says nothing of how training loaded it."""
    checkpoint = skeleton.checkpoint
    if skeleton.adapter is None:
        return main_dtype(skeleton.weights.values())
    frozen = main_dtype(tensor for key, tensor in checkpoint.tensors.items() if ".base_layer." in key)
    config = checkpoint.sidecars.json("config.json", in_run_folder=True)
    return frozen or named_float(config.get("dtype") or config.get("torch_dtype"))


def _starts_untrained(skeleton: Skeleton) -> bool:
    """Whether the lines that build the model leave some of the trained weights still to be loaded."""
    return skeleton.adapter is not None or not skeleton.architecture.reads_text


def _model_lines(skeleton: Skeleton, read_weights: str, loader: Loader) -> list[str]:
    dtype = _trained_dtype(skeleton)
    if skeleton.is_raw:
        return ["model = YourModule(...)  # as the training script builds it"]
    if skeleton.adapter is None and _starts_untrained(skeleton):
        return base_lines(skeleton, dtype)
    if skeleton.adapter is None:
        # Not from the base, whose config lacks what training changed, such as a broken tie.
        sources = {
            "fsdp": f"None, config={{output}}, state_dict={read_weights}",
            "dcp": "None, config={output}, state_dict={}",
        }
        return skeleton.architecture.loading_lines(sources.get(loader.target, "{output}"), dtype=dtype)
    lines, name = base_lines(skeleton, dtype), skeleton.adapter.name
    return [*lines, f"model = peft.PeftModel.from_pretrained(model, {{output}}, {name!r}, is_trainable=True)"]


def _group_lines(names: list[list[str]], is_default: bool, parameters: Parameters) -> list[str]:
    lines = []
    if not {name for group in names for name in group}.issuperset(parameters.trainable):
        lines.append("for name, p in model.named_parameters(): p.requires_grad &= any(name in own for own in names)")
    if not is_default:
        lines.append("groups = [{'params': [model.get_parameter(name) for name in own]} for own in names]")
    return [f"names = json.load(open({{output}} + '/{GROUPS_FILE}'))", *lines] if lines else []


def _trainer_lines(is_default: bool) -> list[str]:
    own = "" if is_default else ", optimizer_cls_and_kwargs=(YourOptimizer, {'params': groups})"
    return [f"trainer = transformers.Trainer(model, args, train_dataset=dataset{own})", _TRAIN]


def _accelerator_lines(plan: OptimizerPlan) -> list[str]:
    members = "[p for p in model.parameters() if p.requires_grad]" if plan.is_default else "groups"
    lines, prepared = [f"optimizer = YourOptimizer({members if plan.names else '...'})"], "model, optimizer"
    if plan.schedule:
        lines.append("scheduler = YourScheduler(optimizer)")
        prepared += ", scheduler"
    return [*lines, f"{prepared} = accelerator.prepare({prepared})", _LOAD_STATE]
