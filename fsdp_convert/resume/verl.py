"""verl's files for another number of ranks, as its FSDP2 workers load them."""

import posixpath
import re

from fsdp_convert.checkpoint.checkpoint import Checkpoint, without_wrappers
from fsdp_convert.checkpoint.file_names import TOKENIZER_KINDS, FileKind
from fsdp_convert.checkpoint.optimizer import refusal
from fsdp_convert.checkpoint.trainers import VERL
from fsdp_convert.errors import CheckpointError, UsageError
from fsdp_convert.formats.archive import Archive, subclass_of
from fsdp_convert.formats.damage import parsing
from fsdp_convert.options import ResumeOptions
from fsdp_convert.plan.copying import Files, json_bytes, listed, read_from_run
from fsdp_convert.plan.plan import TensorFile
from fsdp_convert.plan.rank_layout import MeshNames, rank_file, rank_meshes
from fsdp_convert.resume.optimizer_files import GROUPS_FILE, OptimizerPlan
from fsdp_convert.resume.parameters import Parameters
from fsdp_convert.skeleton.skeleton import Skeleton
from fsdp_convert.tensors.lazy import Lazy

STEP_NAME = re.compile(r"global_step_(\d+)")
_BESIDE_A_MODEL = (*TOKENIZER_KINDS, FileKind.CONFIG, FileKind.PROCESSOR, FileKind.CODE)


def role(checkpoint: Checkpoint) -> str:
    """The model's folder within a step. verl's SFT trainer has none."""
    name = checkpoint.layout.folder.name
    if checkpoint.trainer is VERL and STEP_NAME.fullmatch(name):
        return ""
    return "critic" if name == "critic" else "actor"


def refuse_other_layouts(skeleton: Skeleton, options: ResumeOptions) -> None:
    checkpoint = skeleton.checkpoint
    if checkpoint.sidecars.json("fsdp_config.json").get("FSDP_version") == 1 and not options.weights_only:
        raise CheckpointError(
            f"{checkpoint.place} was saved under FSDP1 (verl's strategy=fsdp), whose optimizer state is flat and has "
            "no map. --for verl writes for FSDP2 only: pass --weights-only, and go on with strategy=fsdp2."
        )
    if skeleton.is_raw and not _saved_meshes(checkpoint):
        raise UsageError(
            f"Under --raw, --for verl shards the tensors that were DTensors, and {checkpoint.place} has no rank files "
            "of those. Pass --base in place of --raw."
        )


def verl_files(
    parameters: Parameters, weights: dict[str, Lazy], optimizer: OptimizerPlan | None, made: Files, world_size: int
) -> tuple[list[TensorFile], Files]:
    """The files of one model of a step. `made` are its config and tokenizer."""
    checkpoint, folder = parameters.skeleton.checkpoint, role(parameters.skeleton.checkpoint)
    saved = _saved_meshes(checkpoint)
    names = saved if parameters.is_raw else parameters.first_names
    sharded = {tensor: name for name, tensor in weights.items() if name in names and tensor.shape}
    parts = {"model": (weights, sharded)}
    if optimizer:
        moments = {tensor: label for tensor, label in optimizer.labels.items() if tensor.shape}
        shapes = {tensor.shape for tensor in sharded}
        if factored := [label for tensor, label in moments.items() if tensor.shape not in shapes]:
            raise refusal(f"{factored[0]} does not have its parameter's shape, so its sharding is unknown")
        parts |= {"optim": (optimizer.state, moments), "extra_state": ({"lr_scheduler": optimizer.schedule}, {})}
    # The script that goes on builds the mesh that it built before, whose name torch compares.
    mesh_names = next((own for own in saved.values() if own is None or len(own) == 1), ("fsdp",))
    tensor_files = [
        rank_file(posixpath.join(folder, f"{part}_world_size_{world_size}_rank_{rank}.pt"), state, cut, rank, mesh)
        for rank, mesh in enumerate(rank_meshes(world_size, mesh_names))
        for part, (state, cut) in parts.items()
    ]
    own = {f"huggingface/{path}": content for path, content in made.items()}
    own["fsdp_config.json"] = json_bytes({"FSDP_version": 2, "world_size": world_size})
    if optimizer and optimizer.names:
        own[GROUPS_FILE] = json_bytes(optimizer.names)
    return tensor_files, _copied(parameters.skeleton) | {posixpath.join(folder, path): own[path] for path in own}


def _saved_meshes(checkpoint: Checkpoint) -> dict[str, MeshNames]:
    """For each DTensor in verl's files, the names of its mesh's dimensions."""
    if checkpoint.trainer is not VERL:
        return {}
    meshes, file = {}, checkpoint.contents.shard_files[0]
    with parsing(file):
        for key, value in Archive(file).root.items():
            if (tensor := subclass_of(value)) and tensor.name == "DTensor":
                mesh = tensor.fields["_spec"].fields["mesh"].fields
                meshes[without_wrappers(key)] = mesh.get("_mesh_dim_names", mesh.get("mesh_dim_names"))
    return meshes


def _copied(skeleton: Skeleton) -> Files:
    """What verl saved that does not depend on the number of ranks."""
    checkpoint, notes = skeleton.checkpoint, skeleton.notes
    folder, files = checkpoint.layout.folder, {}
    if checkpoint.trainer is VERL:
        paths = ["lora_train_meta.json"] if "lora_train_meta.json" in folder.entries else []
        paths += [f"huggingface/{path}" for path in listed(folder / "huggingface", *_BESIDE_A_MODEL)]
        for path, content in read_from_run(folder, paths, checkpoint.place, notes).items():
            files[posixpath.join(role(checkpoint), path)] = content
        if data := checkpoint.sidecars.find("data.pt"):
            files |= read_from_run(data.parent, [data.name], checkpoint.place, notes)
    lost = "any rollouts that were in flight" if "data.pt" in files else "the order of the data"
    notes.add("note", "random-state-dropped", f"not carried over: each rank's random state, and {lost}")
    return files
