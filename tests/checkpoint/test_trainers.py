"""Each trainer's folders open from any level, with its name, its optimizer and its side files.

The files are written by torch's own writers, and arranged as each trainer arranges them.
"""

import json

import pytest
import torch
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert import CheckpointError
from tests.checkpoint.reading import opened, read, weights, write_step
from tests.training.assertions import assert_same_tensors, codes, note_text
from tests.training.synthetic import write_dcp

CONFIG = json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]})
OPTIMIZER = {"state": {"embed.weight": {"exp_avg": torch.ones(7, 5)}}, "param_groups": [{"params": ["embed.weight"]}]}
LOADER = {"_sampler_iter_state": {"generator": torch.get_rng_state(), "odds": torch.ones(9)}, "_num_yielded": 10}
SHARD = "shard-00001-model-00001-of-00001.safetensors"


def write(folder, files):
    """A path that ends in a slash is a DCP folder. Any other is written as its suffix says."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif name.endswith("/"):
            write_dcp(content, path, 2)
        else:
            (save_file if name.endswith(".safetensors") else torch.save)(content, path)
    return folder


# The step's name, the part of it that holds the weights, and its files.
LAYOUTS = {
    "OLMo-core": ("step{}", "model_and_optim", lambda state: {
        "model_and_optim/": {"model": state, "optim": OPTIMIZER}, ".metadata.json": "{}",
        "train/rank0.pt": LOADER, "train/rank1.pt": LOADER, "config.json": '{"model": {"d_model": 5}}'}),
    "torchtitan: DCP": ("step-{}", ".metadata", lambda state: {
        "./": state | {"optimizer": OPTIMIZER, "train_state": {"step": torch.tensor(3), "ntokens_seen": 9}}}),
    "torchtitan: torch_checkpointing": ("step-{}", "model_1.pt", lambda state: {
        "model_0.pt": state, "model_1.pt": state, "optimizer_0.pt": OPTIMIZER, "optimizer_1.pt": OPTIMIZER,
        "train_state_0.pt": {"step": 3}, "metadata.pkl": ""}),
    "torchtitan: last_save_in_hf": ("step-{}", "sharded", lambda state: {
        "model-00001-of-00001.safetensors": state, f"sharded/{SHARD}": state}),
    "NeMo Automodel": ("epoch_0_step_{}", "model", lambda state: {
        f"model/{SHARD}": state, "model/.hf_metadata/config.json": CONFIG, "optim/": {"optim": OPTIMIZER},
        "model/consolidated/model.safetensors": weights(99), "dataloader/dataloader_dp_rank_0.pt": LOADER}),
    "NeMo RL": ("step_{}", "policy/weights/model", lambda state: {
        f"policy/weights/model/{SHARD}": state, "policy/optimizer/optim/": {"optim": OPTIMIZER},
        "policy/tokenizer/tokenizer.json": "{}", "train_dataloader.pt": LOADER}),
    "LLaMA-Factory": ("checkpoint-{}", "model", lambda state: {
        "model/": state, "optimizer/": OPTIMIZER, "metadata.json": "{}", "CHECKPOINT_COMPLETE": "",
        "dataloader/rank_0.pt": LOADER, "hf_model/model.safetensors": weights(99), "hf_model/config.json": CONFIG}),
    "torchtune": ("dist_epoch_{}", ".metadata", lambda state: {
        "./": {"model": state, "optimizer": OPTIMIZER, "epochs_run": 1, "max_steps_per_epoch": 9}}),
    "LitGPT: one file": ("step-{:08}", "lit_model.pth", lambda state: {
        "lit_model.pth": {"model": state, "optimizer": OPTIMIZER}, "model_config.yaml": "hf_config: {}"}),
    "LitGPT: DCP": ("step-{:08}", "lit_model.pth", lambda state: {
        "lit_model.pth/": {"model": state, "optimizer": OPTIMIZER}, "lit_model.pth/meta.pt": {"iter_num": 3}}),
    "VeOmni": ("global_step_{}", "extra_state", lambda state: {
        "./": {"model": state, "optimizer": OPTIMIZER}, "extra_state/extra_state_rank_0.pt": LOADER,
        "hf_ckpt/model.safetensors": weights(99)}),
    "Lingua": ("{:010}", "params.json", lambda state: {
        "./": {"model": state, "optim": OPTIMIZER}, "params.json": "{}", "train_state_00000.json": "{}"}),
    "prime-rl": ("step_{}", "trainer", lambda state: {
        "trainer/": {"app": {"model": state, "optimizers": OPTIMIZER}}, "orchestrator/progress.pt": {"step": 3},
        "../../weights/step_9/model.safetensors": weights(99)}),
    "Ray Train": ("checkpoint_2025-10-{:02}_09-00-00.111111", ".metadata", lambda state: {
        "./": {"app": {"model": state, "optim": OPTIMIZER}}}),
    "diffusers": ("checkpoint-{}", "transformer", lambda state: {
        "transformer/diffusion_pytorch_model.safetensors": state, "optimizer.pt": OPTIMIZER}),
}  # fmt: skip


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_trainers_run_step_and_shards_all_open(tmp_path, kind):
    name, part, files = LAYOUTS[kind]
    run = tmp_path / "outputs" / "checkpoints"
    step = [write(run / name.format(number), files(weights(number))) for number in (9, 10)][-1]
    for path in (run.parent, run, step, step / part):
        checkpoint, notes = opened(path)
        assert (checkpoint.name, checkpoint.writer) == (step.name, kind.partition(":")[0])
        assert (checkpoint.optimizer_size > 0) == ("last_save_in_hf" not in kind)
        assert (checkpoint.sidecars.config_folder() is not None) == (kind in ("NeMo Automodel", "LLaMA-Factory"))
        assert [note for note in notes if note.kind == "warning"] == []
        assert_same_tensors(read(path), weights(10))
    assert opened(run)[0].other_models == []


@pytest.mark.parametrize(
    "state",
    [{"tok_embeddings.weight": torch.ones(2)}, {"state": {"model": weights()}}],
    ids=["torchtitan's embedding", "Composer's nesting"],
)
def test_names_that_any_script_may_use_name_no_trainer(tmp_path, state):
    write(tmp_path, {"saved/": state, "saved/config.json": '{"model_type": "llama", "learning_rate": 1}'})
    assert opened(tmp_path / "saved")[0].writer == "PyTorch"


@pytest.mark.parametrize("name", ["loss", "step", "opt", "scaler", "optim_head"])
def test_a_module_with_the_name_of_training_state_is_kept(tmp_path, name):
    module = {"mean": torch.ones(3), "temperature": torch.tensor(2.0)}
    write_dcp({"net": weights(), name: module}, tmp_path / "nested")
    write_dcp({"kernel": torch.ones(2), name: torch.ones(3)}, tmp_path / "flat")
    assert opened(tmp_path / "nested")[0].skipped_keys == opened(tmp_path / "flat")[0].skipped_keys == {}


def test_training_state_under_those_names_is_set_aside(tmp_path):
    scaler = {"scale": torch.tensor(2.0), "growth_factor": 2.0}
    state = {"loss": torch.ones(9), "step": torch.tensor(3), "opt": {"state": OPTIMIZER["state"]}, "scaler": scaler}
    assert_same_tensors(read(write_dcp({"net": weights(), **state}, tmp_path / "saved")), weights())


@pytest.mark.parametrize("name", ["train_dataloader.pt", "stream.pt"])
def test_a_data_loaders_state_is_never_the_model(tmp_path, name):
    write(tmp_path / "step_1", {"shards/": weights(1), name: LOADER})
    write(tmp_path / "step_2", {name: LOADER})
    assert_same_tensors(read(tmp_path), weights(1))
    assert "step_2" in note_text(fsdp_convert.inspect(tmp_path), "step-skipped")


@pytest.mark.parametrize(
    ("file", "label"),
    [("ema/", "ema"), ("ema.pt", "ema"), ("unet_ema/model.safetensors", "unet_ema"), (".extra/deep/", ".extra")],
)
def test_a_second_model_in_the_step_is_offered(tmp_path, file, label):
    step = write(write_step(tmp_path, 4), {file: weights(99), "optimizer_0/": {"optimizer": OPTIMIZER}})
    assert fsdp_convert.inspect(step).models == ["0", label]
    assert_same_tensors(read(step), weights(4))
    assert_same_tensors(read(step, select=label), weights(99))


def test_a_moving_average_that_was_registered_with_accelerate_is_offered(tmp_path):
    average = {"decay": 0.99, "shadow_params": list(weights(99).values())}
    step = write(write_step(tmp_path, 4), {"custom_checkpoint_0.pkl": LOADER, "custom_checkpoint_1.pkl": average})
    assert fsdp_convert.inspect(step).models == ["0", "ema"]
    assert_same_tensors(read(step), weights(4))


@pytest.mark.parametrize(
    "files",
    [
        {"train.pt": weights(), "stream.pt": LOADER},
        {"net_rank_0.pt": weights(), "net_rank_1.pt": weights(), "ema.pt": weights(99)},
        {"shards/": weights(), "config.json": CONFIG},
        {"policy/weights/": weights(), "train_dataloader.pt": LOADER},
    ],
    ids=["one file", "rank files", "shards beside a config", "a nested policy"],
)
def test_a_folder_with_no_step_in_its_name_opens_if_its_main_model_is_clear(tmp_path, files):
    folder = write(tmp_path / "saved", files)
    assert_same_tensors(read(folder), weights())
    assert (opened(folder)[0].sidecars.config_folder() is not None) == ("config.json" in files)


def test_two_models_of_equal_standing_are_refused_until_one_is_selected(tmp_path):
    step = write(tmp_path / "step_1", {"first/": weights(1), "second/": weights(2)})
    with pytest.raises(CheckpointError, match=r"first, .*second.*--select"):
        read(step)
    assert_same_tensors(read(step, select="second"), weights(2))


def test_another_models_config_and_optimizer_are_not_taken(tmp_path):
    files = {"actor/": weights(1), "critic/": weights(2), "critic/huggingface/config.json": CONFIG}
    step = write(tmp_path / "global_step_1", files | {"optim/": OPTIMIZER})
    actor, critic = opened(step)[0], opened(step / "critic" / "huggingface")[0]
    assert (actor.sidecars.config_folder(), bool(actor.optimizer)) == (None, True)
    assert (critic.sidecars.config_folder().name, bool(critic.optimizer)) == ("huggingface", False)


@pytest.mark.parametrize(
    ("file", "kind", "code"),
    [
        (".meta/hf/config.json", "warning", "unused-config"),
        ("ref/adapter_config.json", "note", "unused-adapter-config"),
    ],
)
def test_a_config_in_a_step_that_is_not_used_is_named(tmp_path, file, kind, code):
    assert file in note_text(fsdp_convert.inspect(write(write_step(tmp_path, 4), {file: CONFIG})), code, kind)


@pytest.mark.parametrize("folder", ["export", "assets/huggingface", "checkpoint-2"])
def test_a_config_in_a_folder_beside_a_step_is_not_taken_for_its_own(tmp_path, folder):
    step = write_step(write(tmp_path, {f"{folder}/config.json": CONFIG}), 4)
    assert "--base" in fsdp_convert.inspect(step).command


@pytest.mark.parametrize(("folders", "is_used"), [(["lora_adapter"], True), (["a/b"], True), (["a", "b"], False)])
def test_the_only_adapter_config_in_a_step_is_used_wherever_it_lies(tmp_path, folders, is_used):
    step = write(write_step(tmp_path, 4), {f"{folder}/adapter_config.json": "{}" for folder in folders})
    assert bool(opened(step)[0].sidecars.adapter_config("default")) == is_used
    assert ("unused-adapter-config" in codes(fsdp_convert.inspect(step))) != is_used


@pytest.mark.parametrize("folder", ["checkpoints", "model_assets"])
def test_the_runs_config_serves_a_step_that_has_none(tmp_path, folder):
    write(tmp_path, {f"{folder}/config.json": CONFIG})
    report = fsdp_convert.inspect(write_step(tmp_path / "checkpoints", 4))
    assert f"{folder}/config.json" in note_text(report, "run-config")
    assert "--base" not in report.command


def test_the_search_of_a_huge_step_is_bounded_and_still_finds_the_model(tmp_path):
    step = write(tmp_path / "step_1", {"policy/weights/model/": weights()})
    for number in range(300):
        (step / f"images{number}" / "a").mkdir(parents=True)
    (step / "loop").symlink_to(step)
    assert_same_tensors(read(step), weights())


def test_a_sentence_transformer_is_read_from_all_its_modules(tmp_path):
    modules = [("0", "", "Transformer"), ("1", "1_Pooling", "Pooling"), ("2", "2_Dense", "Dense")]
    listing = [
        {"name": name, "path": path, "type": f"sentence_transformers.models.{kind}"} for name, path, kind in modules
    ]
    dense = {"linear.weight": torch.ones(2, 5)}
    files = {"model.safetensors": weights(), "1_Pooling/config.json": "{}", "2_Dense/model.safetensors": dense}
    checkpoint, notes = opened(write(tmp_path / "saved", files | {"modules.json": json.dumps(listing)}))
    expected = {f"0.model.{name}": tensor for name, tensor in weights().items()} | {"2.linear.weight": torch.ones(2, 5)}
    assert_same_tensors({name: tensor.read() for name, tensor in checkpoint.tensors.items()}, expected)
    assert not notes


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("README.md", "\ufeff---\r\nbase_model: org/base\r\ntags:\r\n- trl\r\n---\r\n# Card", "org/base"),
        ("README.md", "---\nbase_model:\n- org/base\n---\n", "org/base"),
        ("README.md", "---\nbase_model: [a/b, c/d]\n---\n", None),
        ("README.md", "---\n: [\n---\n", None),
        ("README.md", "base_model: org/base", None),
        ("checkpoint-4/config.yaml", "model:\n  pretrained_model_name_or_path: org/base", "org/base"),
        ("checkpoint-4/config.yaml", "policy: {model_name: org/base}", "org/base"),
        ("checkpoint-4/config.yaml", "model: small", None),
        ("checkpoint-4/model_config.yaml", "hf_config: {name: base, org: org}", "org/base"),
    ],
)
def test_the_base_is_taken_from_the_card_or_the_trainers_config(tmp_path, file, text, name):
    named = opened(write_step(write(tmp_path, {file: text}), 4))[0].sidecars.named_base()
    assert (named and (named.name, named.place.local)) == (name and (name, tmp_path / file))
