"""One row for each trainer: how to recognise its saves, and where it puts things.

A checkpoint's trainer is known only once its index is read. So the search for steps, models and side files uses the
columns of all the rows together, and a new row teaches the search its trainer's names.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Sign(NamedTuple):
    """Patterns that, when all of them match, fit only one trainer."""

    files: tuple[str, ...] = ()  # each matches the path of a file within the step
    keys: tuple[str, ...] = ()  # each matches a key of the state dict
    in_own_step: bool = False  # the step is named as this trainer names its steps


@dataclass(frozen=True)
class Trainer:
    name: str  # for display only
    signs: tuple[Sign, ...] = ()
    step_name: str = ""  # a pattern, with the groups `step` and `epoch` where it has them
    models: tuple[str, ...] = ()  # what it calls the main model's folder or file, within a step
    copies: tuple[str, ...] = ()  # folders with another form of the same weights
    side_folders: tuple[str, ...] = ()  # folders with a config or a tokenizer
    state: tuple[str, ...] = ()  # patterns for files and folders of training state
    settings: tuple[str, ...] = ()  # files in a step that record how the run was set up
    base_fields: tuple[tuple[str, str], ...] = ()  # a YAML file, and the dotted fields that spell the base's name
    # How it shows that a save has finished.
    unfinished_marker: str = ""  # a file that lies in a step for as long as it is being saved
    done_marker: str = ""  # a file that it adds to a finished step
    tracker: str = ""  # a file in the run folder with the number or the name of the last finished step
    last_file: str = ""  # a pattern for what it writes last into a step, which resuming needs and converting does not


_TITAN_EMBEDDING = r"tok_embeddings\.weight"

TRANSFORMERS_TRAINER = Trainer(
    "Trainer",
    (Sign(files=(r"trainer_state\.json",)),),
    state=("training_args.*", r"trainer_state\.json"),
    settings=("args.json", "additional_config.json", "tokens_state.json"),  # ms-swift's and axolotl's
    unfinished_marker="checkpoint-is-incomplete.txt",
    last_file=r"trainer_state\.json",
)
ACCELERATE = Trainer(
    "accelerate",
    (Sign(files=(r"pytorch_model_fsdp.*|pytorch_model_\d+/.*|random_states_\d+\.pkl|optimizer\.bin",)),),
    state=("random_states.*", "custom_checkpoint_.*", "dl_state.*"),
    last_file=r"random_states_0\.pkl",
)
VERL = Trainer(
    "verl",
    (Sign(files=(r"model_world_size_\d+_rank_\d+\.pt",)),),
    models=("actor",),
    copies=("huggingface", "lora_adapter"),
    side_folders=("huggingface",),
    state=(r"data\.pt",),
    settings=("fsdp_config.json",),
    tracker="latest_checkpointed_iteration.txt",
    last_file=r"data\.pt",
)
MEGATRON = Trainer(
    "Megatron",
    (Sign(keys=(r"(.*\.)?decoder\.layers\.(\d+\.)?self_attention\.linear_(qkv|proj)\..*",)),),
    state=(r"common\.pt", r"(latest_)?train_state\.pt"),
    settings=("metadata.json", "run_config.yaml", "integrity.json"),
    base_fields=(("run_config.yaml", "model.hf_model_id"),),
    tracker="latest_checkpointed_iteration.txt",
)
# Its `latest` lies beside the folder of a save: in a run folder, or in a step of the trainer that called it.
DEEPSPEED = Trainer(
    "DeepSpeed",
    (Sign(files=(r"([^/]+/)?[^/]*mp_rank_\d+_model_states\.pt",)),),
    done_marker="latest",
    tracker="latest",
)
TRANSFORMERS = Trainer("transformers")  # no sign of a trainer, but a config that transformers wrote
PYTORCH = Trainer("PyTorch")  # no sign at all

# The first row that fits is taken, so a trainer comes before the libraries that it is built on.
TRAINERS = (
    TRANSFORMERS_TRAINER,
    VERL,
    MEGATRON,
    Trainer(
        "LLaMA-Factory",
        (Sign(files=(r"metadata\.json", "model/.*"), in_own_step=True),),
        step_name=r"checkpoint-(?P<step>\d+)",
        models=("model",),
        copies=("hf_model",),
        side_folders=("hf_model",),
        settings=("metadata.json",),
        done_marker="CHECKPOINT_COMPLETE",
    ),
    Trainer(
        "llama-cookbook",
        (Sign(files=(r"train_params\.yaml",)),),
        settings=("train_params.yaml",),
        base_fields=(("train_params.yaml", "model_name"),),
    ),
    Trainer(
        "LitGPT",
        (Sign(files=(r"lit_model\.pth.*",)),),
        models=("lit_model",),
        settings=("model_config.yaml", "hyperparameters.yaml"),
        base_fields=(("model_config.yaml", "hf_config.org/hf_config.name"),),
    ),
    Trainer(
        "Lightning",
        (Sign(files=(r"meta\.pt", r"\.metadata")), Sign(keys=("pytorch-lightning_version",))),
        state=(r"meta\.pt",),
        last_file=r"meta\.pt",
    ),
    Trainer(
        "Composer",
        (
            Sign(keys=(r"state\.model\..*", r"state\.(timestamp|integrations|metadata\.composer_env_info)\b.*")),
            Sign(keys=(r"state\.model\..*",), in_own_step=True),
        ),
        step_name=r"ep(?P<epoch>\d+)-ba(?P<step>\d+).*",
    ),
    Trainer(
        "OLMo-core",
        (
            Sign(files=(r"model_and_optim/\.metadata", r"\.metadata\.json|train/rank0\.pt")),
            Sign(keys=(r"model\.lm_head\.w_out\.weight", r"model\.blocks\..*")),
        ),
        models=("model_and_optim",),
        state=("train",),
        settings=("config.json", ".metadata.json", "data_paths.txt"),
    ),
    Trainer(
        "NeMo RL",
        (Sign(files=("policy/weights/.*",)),),
        models=("policy",),
        state=("replay_buffer.*",),
        settings=("config.yaml", "training_info.json"),
        base_fields=(("config.yaml", "policy.model_name"),),
    ),
    Trainer(
        "NeMo Automodel",
        (
            Sign(files=(r"\.hf_metadata/.*|consolidate\.sh|step_scheduler\.pt",)),
            Sign(files=("model/.*",), in_own_step=True),
        ),
        step_name=r"epoch_(?P<epoch>\d+)_step_(?P<step>\d+)",
        models=("model",),
        copies=("consolidated",),
        side_folders=(".hf_metadata", "consolidated"),
        settings=("config.yaml", "losses.json", "consolidate.sh", "fqn_to_file_index_mapping.json"),
        base_fields=(("config.yaml", "model.pretrained_model_name_or_path"),),
        unfinished_marker=".incomplete",
    ),
    Trainer(
        "VeOmni",
        (Sign(files=(r"extra_state/extra_state_rank_\d+\.pt",)),),
        copies=("hf_ckpt",),
        side_folders=("hf_ckpt", "model_assets"),
        state=("extra_state.*",),
    ),
    Trainer(
        "Lingua",
        (Sign(files=(r"params\.json", r"train_state_\d+\.json")),),
        settings=("params.json",),
        last_file=r"train_state_0+\.json",
    ),
    Trainer(
        "prime-rl",
        (
            Sign(files=(r"trainer/\.metadata",), keys=(r"app\.model\..*",)),
            Sign(keys=(r"app\.model\..*", r"app\.progress\.total_tokens")),
        ),
        models=("trainer",),
        copies=("weight", "weights", "broadcasts"),
        state=(r"orchestrator(\.pt)?", "rollouts"),
    ),
    Trainer(
        "torchtune",
        (Sign(keys=(r"model\..*\.sa_norm\.scale",)), Sign(keys=("epochs_run", "max_steps_per_epoch"))),
        step_name=r"dist_epoch_(?P<epoch>\d+)",
        state=("recipe_state.*",),
    ),
    Trainer(
        "torchtitan",
        (
            Sign(keys=(_TITAN_EMBEDDING,), in_own_step=True),
            Sign(keys=(r"train_state\.step", rf"train_state\.ntokens_seen|{_TITAN_EMBEDDING}")),
            Sign(keys=(_TITAN_EMBEDDING, r"layers\.\d+\.(attention\.qkv_linear|moe\.router|.*\.routed_experts)\..*")),
            Sign(files=(r"metadata\.pkl", r"model_0\.pt")),
            Sign(files=(r"sharded/shard-.*\.safetensors",), in_own_step=True),
        ),
        step_name=r"step-(?P<step>\d+)",
        copies=("sharded",),
        state=("train_state.*",),
        settings=("metadata.pkl",),
    ),
    Trainer(
        "Modalities",
        (Sign(in_own_step=True),),
        step_name=r"eid_.*-seen_steps_(?P<step>\d+)-seen_tokens_.*",
    ),
    Trainer(
        "Ray Train",
        (Sign(in_own_step=True),),
        step_name=r"checkpoint_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.\d{6}",
    ),
    DEEPSPEED,
    ACCELERATE,
    Trainer(
        "diffusers",
        (Sign(files=(r"(diffusion_pytorch_model|pytorch_lora_weights)\b.*",)),),
        models=("transformer", "unet", "controlnet"),
    ),
    Trainer("sentence-transformers", (Sign(files=(r"modules\.json", r"config_sentence_transformers\.json")),)),
    Trainer("PEFT", (Sign(files=(r"adapter_model\b.*",)),)),
)


def _all_match(patterns: Iterable[str], texts: Collection[str]) -> bool:
    return all(any(map(re.compile(pattern).fullmatch, texts)) for pattern in patterns)


def detect_trainer(step_name: str, files: Collection[str], keys: Collection[str]) -> Trainer | None:
    """The trainer whose signs a step shows. `files` are paths within the step, and `keys` the state dict's."""
    for trainer in TRAINERS:
        in_own_step = bool(trainer.step_name and re.fullmatch(trainer.step_name, step_name))
        for sign in trainer.signs:
            if (in_own_step or not sign.in_own_step) and _all_match(sign.files, files) and _all_match(sign.keys, keys):
                return trainer
    return None
