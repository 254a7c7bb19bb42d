"""The lines of Python that continue a run from a prepared checkpoint. `{output}` stands for its path."""

from fsdp_convert.plan.usage import base_lines
from fsdp_convert.resume.optimizer_files import GROUPS_FILE, Loader, OptimizerPlan
from fsdp_convert.resume.parameters import Parameters
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.lazy import main_dtype


def usage_lines(parameters: Parameters, weights_file: str, plan: OptimizerPlan | None, loader: Loader) -> list[str]:
    launch = ["# launch with FSDP, and state_dict_type FULL_STATE_DICT"] if loader.target == "fsdp" else []
    read_weights = f"torch.load({{output}} + '/{weights_file}', mmap=True)"
    lines = [*launch, *_model_lines(parameters.skeleton, read_weights, loader)]
    if plan and plan.names:
        lines += _group_lines(plan.names, plan.is_default, parameters)
    if loader.is_trainer:
        return lines + _trainer_lines(plan is None or plan.is_default)
    if plan:
        return lines + _accelerator_lines(plan)
    # `load_state` would want a file for the optimizer.
    return [*lines, f"model.load_state_dict({read_weights})"] if _starts_untrained(parameters.skeleton) else lines


def _starts_untrained(skeleton: Skeleton) -> bool:
    """Whether the lines that build the model leave some of the trained weights still to be loaded."""
    return skeleton.adapter is not None or not skeleton.architecture.reads_text


def _model_lines(skeleton: Skeleton, read_weights: str, loader: Loader) -> list[str]:
    dtype = main_dtype(skeleton.weights.values())
    if skeleton.is_raw:
        return ["model = YourModule(...)  # as the training script builds it"]
    if skeleton.adapter is None and _starts_untrained(skeleton):
        return base_lines(skeleton, dtype)
    if skeleton.adapter is None:
        # Not from the base, whose config lacks what training changed, such as a broken tie.
        source = f"None, config={{output}}, state_dict={read_weights}" if loader.target == "fsdp" else "{output}"
        return skeleton.architecture.loading_lines(source, dtype=dtype)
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
    return [
        f"trainer = transformers.Trainer(model, args, train_dataset=dataset{own})",
        "trainer.train(resume_from_checkpoint={output})",
    ]


def _accelerator_lines(plan: OptimizerPlan) -> list[str]:
    members = "[p for p in model.parameters() if p.requires_grad]" if plan.is_default else "groups"
    lines, prepared = [f"optimizer = YourOptimizer({members if plan.names else '...'})"], "model, optimizer"
    if plan.scheduler:
        lines.append("scheduler = YourScheduler(optimizer)")
        prepared += ", scheduler"
    return [*lines, f"{prepared} = accelerator.prepare({prepared})", "accelerator.load_state({output})"]
