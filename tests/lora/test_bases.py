"""The weights beneath an adapter: where they come from, and what is said when they are not the trained ones."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from fsdp_convert import ConversionError
from fsdp_convert.checkpoint.bases import Bases
from fsdp_convert.storage.store import LocalStore
from tests.lora.runs import ALPHA, STYLES, Scenario, lora, train, written_config
from tests.skeleton.bench import edit_json
from tests.training import models
from tests.training.assertions import codes, note_text, tensors_on_disk
from tests.training.versions import needs


def _other_base(run) -> Path:
    models.randomized(run.scenario.build(), seed=7).save_pretrained(folder := run.new_folder("other"))
    return folder


def _as_qlora(state, dtype):
    """What bitsandbytes leaves of each linear layer: one packed column, and perhaps its scales."""
    packed = {key for key in state if "_proj" in key and "lora_" not in key}
    columns = {key: torch.ones(state[key].numel() // 2 // dtype.itemsize, 1, dtype=dtype) for key in packed}
    return state | columns | {f"{key}.absmax": torch.ones(4) for key in packed}


def test_a_sharded_base_merges(start):
    run = start("dora", max_shard_size="8KB")
    assert len(list(run.base.glob("*.safetensors"))) > 2
    run.assert_merged(run.convert(run.save(), merge=True))


def test_a_bin_base_merges(start):
    run = start("tied-embedding")
    torch.save(run.untrained().state_dict(), run.base / "pytorch_model.bin")
    (run.base / "model.safetensors").unlink()
    run.assert_merged(run.convert(run.save(), merge=True))


def test_a_narrow_base_is_merged_in_float32_and_rounded_once(start):
    run = start(Scenario(build=lambda: models.llama().bfloat16()))
    found = tensors_on_disk(Path(run.convert(run.save(), merge=True, rounding="nearest").output))
    name, layer = "model.layers.0.self_attn.q_proj.weight", run.model.base_model.model.model.layers[0].self_attn.q_proj
    delta = layer.get_delta_weight("default")
    assert torch.equal(found[name], (layer.weight + delta).bfloat16())
    assert not torch.equal(found[name], layer.weight.bfloat16() + delta.bfloat16())


def test_frozen_weights_outrank_a_base_that_differs(start):
    run = start()
    checkpoint, other = run.save("with-base"), _other_base(run)
    merged = run.convert(checkpoint, base=other, merge=True)
    run.assert_merged(merged)
    for report in (merged, run.convert(checkpoint, base=other)):
        assert "frozen-differ" in codes(report, "warning")


def test_without_frozen_weights_the_base_is_said_to_be_unchecked(start):
    run = start()
    assert "adapter-base-assumed" in codes(run.convert(run.save()), "assumption")
    assert "adapter-base-assumed" not in codes(run.convert(run.save("with-base")), "assumption")


@pytest.mark.parametrize("build", [lambda: models.llama(hidden_size=32), lambda: models.llama(num_hidden_layers=1)])
def test_a_base_of_another_size_is_refused(start, build):
    run = start()
    build().save_pretrained(other := run.new_folder("other"))
    with pytest.raises(ConversionError, match="--base"):
        run.convert(run.save(), base=other)


def test_a_base_without_weights_serves_an_adapter_and_a_merge_only_from_frozen_weights(start):
    run = start("resized-frozen")
    run.untrained().config.from_pretrained(run.base).save_pretrained(bare := run.new_folder("bare"))
    run.assert_adapter(run.convert(run.save("with-base"), base=bare))
    run.assert_merged(run.convert(run.save("with-base"), base=bare, merge=True))
    with pytest.raises(ConversionError, match="--base"):
        run.convert(run.save(), base=bare, merge=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_qlora_merges_into_the_unquantised_base(start, dtype):
    run = start()
    checkpoint = run.save(state=_as_qlora(run.state("with-base"), dtype))
    merged = run.convert(checkpoint, merge=True)
    run.assert_merged(merged)
    assert "frozen-quantised" in codes(merged, "note")
    run.assert_adapter(run.convert(checkpoint))


@pytest.mark.parametrize("style", STYLES)
def test_a_base_that_cannot_be_dequantised_serves_an_adapter_but_no_merge(start, style):
    run = start()
    quantised = _other_base(run)
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (quantised / "config.json").write_text(json.dumps(config))
    checkpoint = run.save(state=_as_qlora(run.state(style), torch.uint8))
    run.assert_adapter(run.convert(checkpoint, base=quantised))
    with pytest.raises(ConversionError, match="--base"):
        run.convert(checkpoint, base=quantised, merge=True)


def test_resized_embeddings_that_were_not_saved_are_not_made_up(start):
    run = start(Scenario(lora(target_modules=["q_proj", "lm_head"]), vocab_size=80))
    checkpoint = run.save(state={key: t for key, t in run.state().items() if "lora_" in key})
    assert "new-weights-unsaved" in codes(run.convert(checkpoint), "warning")
    with pytest.raises(ConversionError, match="embed_tokens"):
        run.convert(checkpoint, merge=True)


@pytest.mark.parametrize("name", ["resized-saved", "resized-tied-saved"])
def test_resized_copies_are_recognised_by_their_bare_names_alone(start, name):
    run = start(name)
    checkpoint = run.save(state=run.state(save_embedding_layers=False), optimizer=False)
    run.assert_adapter(run.convert(checkpoint))
    run.assert_merged(run.convert(checkpoint, merge=True))


def test_parameters_unfrozen_by_hand_travel_with_the_adapter_or_are_reported_lost(start):
    run = start()
    run.model.base_model.model.model.norm.requires_grad_()
    train(run.model)
    run.assert_adapter(run.convert(run.save("with-base")))
    assert "model.norm.weight" in note_text(run.convert(run.save(), merge=True), "trained-weights-unsaved", "warning")


def test_pissa_streams_with_its_frozen_weights_and_is_repeated_in_memory_without(start):
    run = start("pissa")
    assert "merged-in-memory" in codes(run.convert(run.save(config=True), merge=True), "note")
    assert "merged-in-memory" not in codes(run.convert(run.save("with-base", config=True), merge=True), "note")
    without_config = run.convert(run.save("with-base"), merge=True)
    run.assert_merged(without_config)
    assert "frozen-differ" in codes(without_config, "warning")


def test_a_randomised_initialiser_is_said_to_be_inexact(start):
    run = start(Scenario(lora(init_lora_weights="pissa_niter_2")))
    assert "initialiser-unrepeatable" in codes(run.convert(run.save(config=True), merge=True), "warning")
    run.assert_merged(run.convert(run.save("with-base", config=True), merge=True))


def test_an_initialiser_that_needs_training_data_is_not_merged_without_the_frozen_weights(start):
    run = start()
    run.model.peft_config["default"].init_lora_weights = "lora_ga"
    with pytest.raises(ConversionError, match=r"lora_ga.*--base"):
        run.convert(run.save(config=True), merge=True)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("name", "halves"),
    [
        ("experts", "w1 w2 w3"),
        pytest.param(
            "experts-all-linear",
            "gate_proj up_proj down_proj",
            marks=needs("peft", "0.22", "earlier versions cannot load Qwen2-MoE's separate experts"),
        ),
    ],
)
@pytest.mark.parametrize("config", [False, True])
def test_one_adapter_for_each_expert_as_transformers_4_had_merges(start, name, halves, config):
    run, targets = start(name), [*halves.split(), "q_proj"]
    weights, state = load_file(run.base / "model.safetensors"), {}
    for key, weight in weights.items():
        if (module := key.removesuffix(".weight")).endswith(tuple(targets)):
            down, up = torch.randn(4, weight.shape[1]) * 0.1, torch.randn(weight.shape[0], 4) * 0.1
            state |= {f"base_model.model.{module}.lora_{side}.weight": t for side, t in zip("AB", (down, up))}
            weights[key] = weight + ALPHA / 4 * up @ down
    run.model = run.model_class.from_pretrained(None, config=run.model.config, state_dict=dict(weights))
    checkpoint = run.save(state=state, optimizer=False)
    if config:
        lora(target_modules=targets)().save_pretrained(checkpoint)
    run.assert_merged(run.convert(checkpoint, merge=True))
    run.assert_adapter(run.convert(checkpoint))


def _key_mapping(run, name):
    checkpoint = run.save(config=True)
    edit_json(checkpoint / "adapter_config.json", base_model_name_or_path=str(name))
    return checkpoint


def test_another_base_than_the_one_that_the_checkpoint_names_is_a_warning(start):
    run = start()
    report = run.convert(_key_mapping(run, run.base), base=_other_base(run), merge=True)
    assert str(run.base) in note_text(report, "other-base-named", "warning")


def test_the_named_base_is_recognised_under_other_names(start):
    run = start()
    run.untrained().bfloat16().save_pretrained(narrow := run.new_folder("copy"))
    for name in (narrow, "someone/Base-bnb-4bit", "/gone/base/", "/gone/models--someone--base/snapshots/0123"):
        assert not codes(run.convert(_key_mapping(run, name))) & {"other-base-named", "base-assumed-same"}


def test_a_named_base_that_cannot_be_compared_is_an_assumption(start):
    run = start()
    assert "base-assumed-same" in codes(run.convert(_key_mapping(run, "someone/llama"), strict=True), "assumption")


def test_the_base_is_taken_from_the_run_s_model_card(start):
    run = start()
    checkpoint = run.save().rename(run.folder / "checkpoint-2")
    (run.folder / "README.md").write_text(f"---\nbase_model: {run.base}\n---\n", encoding="utf-8-sig")
    report = run.convert(checkpoint, base=None, merge=True)
    run.assert_merged(report)
    assert "base-recorded" in codes(report, "note")


def test_a_base_folder_s_name_need_not_be_utf_8(start):
    run = start()
    latin = run.base.rename(run.folder / os.fsdecode(b"caf\xe9"))
    assert written_config(run.convert(run.save(), base=latin))["base_model_name_or_path"] == str(latin)


def test_a_pipeline_s_parts_are_its_folders_with_a_config(tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps(dict.fromkeys(["scheduler", "unet", "vae"])))
    for name in ("unet", "vae", "unlisted"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
        save_file({name: torch.ones(2)}, tmp_path / name / "diffusion_pytorch_model.fp16.safetensors")
    pipeline = Bases(LocalStore()).open(tmp_path, None)
    assert {part.subfolder: list(part.tensors) for part in pipeline.parts(None)} == {"unet": ["unet"], "vae": ["vae"]}
    assert [part.origin for part in pipeline.parts("unlisted/")] == [str(tmp_path)]
    with pytest.raises(ConversionError, match="unet, unlisted, vae"):
        pipeline.parts("scheduler")
