"""An adapter as the base, as after SFT and then DPO: it stands for its own base with it merged in."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fsdp_convert
from fsdp_convert import ConversionError
from fsdp_convert.publish.hub.card import model_cards
from tests.lora.runs import STYLES, Scenario, lora, written_config
from tests.lora.test_quantised import BLOCKS, quantise
from tests.publish.test_card import record_of
from tests.skeleton.bench import edit_json
from tests.training import models
from tests.training.assertions import codes, tensors_on_disk
from tests.training.versions import needs


def _loaded_as_printed(report):
    scope = {"transformers": transformers, "peft": peft}
    exec("\n".join(report.usage), scope)
    return scope["model"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("first", "style"),
    [("plain", STYLES[1]), ("dora", STYLES[1]), ("resized-tied-saved", STYLES[0]), ("experts", STYLES[0])],
)
def test_a_second_adapter_comes_back_on_the_first(start, first, style):
    run = start(first)
    sft = run.next_stage()
    checkpoint = run.save(style, config=True)
    run.assert_merged(run.convert(checkpoint, base=sft, merge=True, verify="full", strict=True))
    adapter = run.convert(checkpoint, base=sft, verify="full", strict=True)
    assert written_config(adapter)["base_model_name_or_path"] == str(sft)
    assert "vllm-unsupported" in codes(adapter)
    run.assert_same_outputs(_loaded_as_printed(adapter))


def test_a_reward_model_on_an_sft_adapter(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = start()
    sft = run.next_stage(lora(task_type="SEQ_CLS"), transformers.LlamaForSequenceClassification)
    run.assert_merged(run.convert(run.save(), base=sft, merge=True))
    run.assert_same_outputs(_loaded_as_printed(run.convert(run.save(), base=sft)))


def test_a_chain_is_followed_from_what_each_adapter_records(start):
    run = start()
    first = run.next_stage()
    second = run.convert(run.save(), base=first).output
    run.next_stage(lora(target_modules=["up_proj", "q_proj"]))
    third = run.convert(run.save(), base=second)
    run.assert_same_outputs(_loaded_as_printed(third))
    run.assert_merged(fsdp_convert.convert(third.output, merge=True, output=run.new_folder("out"), verify="tensors"))
    record = record_of(third.output)
    assert record.base["adapts"]["adapts"]["name"] == run.base.name
    assert "{base" not in next(model_cards(record, "org/model"))
    assert str(run.folder) not in Path(third.output, "conversion.json").read_text()


def test_both_updates_are_added_before_the_only_rounding(start):
    run = start(Scenario(lora(modules_to_save=["norm"]), lambda: models.llama().bfloat16()))
    sft = run.next_stage()
    run.assert_merged(run.convert(run.save(), base=sft, merge=True, dtype="float32"))
    narrow = tensors_on_disk(Path(run.convert(run.save(), base=sft, merge=True).output))
    assert {tensor.dtype for tensor in narrow.values()} == {torch.bfloat16}


def test_frozen_weights_show_whether_the_first_adapter_was_merged(start):
    run = start(Scenario(build=lambda: models.llama().bfloat16()))
    run.model.bfloat16()
    sft = run.next_stage()
    checkpoint = run.save("with-base")
    assert "frozen-differ" not in codes(run.convert(checkpoint, base=sft))
    assert "frozen-differ" in codes(run.convert(checkpoint), "warning")


def test_the_model_beneath_a_recorded_adapter_is_another_base(start):
    run = start()
    sft = run.next_stage()
    adapter = Path(run.convert(run.save(), base=sft).output)
    assert "other-base-named" in codes(run.convert(adapter, merge=True), "warning")


def test_the_pretrained_model_is_refused_if_the_log_shows_that_an_adapter_was_merged_first(start):
    run = start()
    sft = run.next_stage()
    checkpoint = run.save(config=True)
    arguments = {"model_name_or_path": str(run.base), "adapter_name_or_path": str(sft), "create_new_adapter": True}
    (checkpoint / "training_args.yaml").write_text(json.dumps(arguments))
    with pytest.raises(ConversionError, match=sft.name):
        run.convert(checkpoint, merge=True)
    run.assert_merged(run.convert(checkpoint, base=sft, merge=True))
    assert run.convert(checkpoint, skip_check="continued-adapter").status == "written"
    (checkpoint / "training_args.yaml").write_text(json.dumps(arguments | {"create_new_adapter": False}))
    assert run.convert(checkpoint).status == "written"


@needs("transformers", "5.0", "earlier versions cannot dequantise FP8")
def test_the_quantised_form_of_the_model_beneath_holds_both_updates(start):
    run = start()
    before = quantise(run, BLOCKS)
    sft = run.next_stage()
    report = run.convert(run.save(), base=sft, merge=True, quantize="base")
    after = tensors_on_disk(Path(report.output))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name].float(), after[name].float())}
    assert changed == {"q_proj", "v_proj", "o_proj"}
    assert written_config(report, "config.json")["quantization_config"] == BLOCKS


def test_an_adapter_that_was_only_trained_further_is_not_counted_twice(start):
    run = start()
    run.model.save_pretrained(sft := run.new_folder("adapter"))
    checkpoint = run.save(state={key: t + 0.03 * torch.randn_like(t) for key, t in run.state().items()})
    with pytest.raises(ConversionError, match="continued-adapter"):
        run.convert(checkpoint, base=sft, merge=True)


@pytest.mark.parametrize("changed", ["adapter_model.safetensors", "model.safetensors"])
def test_a_change_to_either_base_makes_an_output_stale(start, changed):
    run = start()
    sft = run.next_stage()
    checkpoint, options = run.save(), {"base": sft, "merge": True, "output": run.folder / "out", "skip_existing": True}
    assert [run.convert(checkpoint, **options).status for _ in range(2)] == ["written", "skipped"]
    file = (sft if changed.startswith("adapter") else run.base) / changed
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    assert run.convert(checkpoint, **options, overwrite=True).status == "written"


def test_neither_base_is_written_over(start):
    run = start()
    sft = run.next_stage()
    for folder in (sft, run.base):
        with pytest.raises(ConversionError, match=folder.name):
            run.convert(run.save(), base=sft, output=folder, overwrite=True)


@pytest.mark.parametrize("name", [None, "/gone/base", "itself"])
def test_an_adapter_whose_own_base_is_unknown_is_refused(start, name):
    run = start()
    sft = run.next_stage()
    edit_json(sft / "adapter_config.json", base_model_name_or_path=str(sft) if name == "itself" else name)
    with pytest.raises(ConversionError, match="base_model_name_or_path"):
        run.convert(run.save(), base=sft)


def test_an_adapter_that_merges_only_in_memory_must_be_merged_first(start):
    run = start("ia3")
    sft = run.next_stage()
    with pytest.raises(ConversionError, match="--merge"):
        run.convert(run.save(), base=sft)


def test_an_adapter_on_a_tied_weight_is_refused_as_the_base_since_merges_of_it_differ(start):
    run = start("tied-head")
    sft = run.next_stage()
    with pytest.raises(ConversionError, match=r"lm_head\.weight"):
        run.convert(run.save(), base=sft, merge=True)


def test_the_first_adapters_folder_may_hold_a_config_and_gives_its_tokenizer(start):
    run = start()
    sft = run.next_stage()
    run.model.config.save_pretrained(sft)
    models.tokenizer().save_pretrained(sft)
    edit_json(sft / "tokenizer_config.json", model_max_length=77)
    merged = run.convert(run.save(), base=sft, merge=True)
    run.assert_merged(merged)
    assert json.loads(Path(merged.output, "tokenizer_config.json").read_text())["model_max_length"] == 77


def test_the_eos_that_the_first_adapter_brought_reaches_the_config(start):
    run, tokenizer = start("resized-saved"), models.tokenizer()
    tokenizer.save_pretrained(run.base)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.save_pretrained(sft := run.next_stage())
    merged = run.convert(run.save(state=run.state(save_embedding_layers=False)), base=sft, merge=True)
    assert written_config(merged, "config.json")["eos_token_id"] == tokenizer.eos_token_id


def test_rows_that_the_first_adapter_added_need_a_tokenizer(start):
    run = start("resized-saved")
    models.tokenizer().save_pretrained(run.base)
    sft = run.next_stage()
    with pytest.raises(ConversionError, match=f"--tokenizer {run.base}"):
        run.convert(run.save(), base=sft, merge=True)
    run.assert_merged(run.convert(run.save(), base=sft, merge=True, tokenizer=run.base))


def test_qlora_on_an_unquantised_base_is_said_to_differ_from_the_live_model(start):
    run = start()
    checkpoint = run.save()
    assert "frozen-quantised" not in codes(run.convert(checkpoint, merge=True))
    (checkpoint / "args.json").write_text(json.dumps({"quant_bits": 4}))
    assert "frozen-quantised" in codes(run.convert(checkpoint, merge=True), "note")
