"""What the shards cannot tell: the alpha, the config, and which adapter is meant."""

import json
from pathlib import Path

import peft
import pytest

import fsdp_convert
from fsdp_convert import ConversionError, ModelError
from tests.lora.runs import ALPHA, STYLES, Scenario, lora, train, written_config
from tests.training.assertions import note_text
from tests.training.versions import needs


def _edit(folder, name="adapter_config.json", **fields):
    file = Path(folder, name)
    config = json.loads(file.read_text()) | fields
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return file


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", "modules_to_save": None}),
        ("some-layers", {"target_modules": ["1.self_attn.q_proj", "1.self_attn.v_proj"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("bias-all", {"bias": "all"}),
        ("bias-lora-only", {"bias": "lora_only"}),
        ("llama-classifier", {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}),
        ("t5", {"task_type": "SEQ_2_SEQ_LM"}),
        ("whisper", {"task_type": None}),
        ("bare-llama", {"task_type": "FEATURE_EXTRACTION"}),
    ],
)
def test_the_inferred_config_is_minimal_and_names_the_task_and_base(start, name, expected):
    run = start(name)
    config = written_config(run.convert(run.save("with-base")))
    assert {field: config[field] for field in expected} == expected
    assert config["base_model_name_or_path"] == str(run.base)


def test_an_unknown_alpha_is_refused_by_every_command_that_would_apply_it(start):
    run = start()
    checkpoint = run.save()
    for command, options in [
        (fsdp_convert.convert, {"output": run.folder / "out"}),
        (fsdp_convert.convert, {"output": run.folder / "out", "merge": True}),
        (fsdp_convert.prepare_resume, {"output": run.folder / "out", "weights_only": True}),
        (fsdp_convert.load_model, {}),
    ]:
        with pytest.raises(ModelError, match="--lora-alpha"):
            command(checkpoint, base=run.base, **options)
    assert not (run.folder / "out").exists()


def test_commands_that_never_apply_the_alpha_do_not_need_it(start):
    run = start()
    first, second = run.save(), run.save()
    report = fsdp_convert.inspect(first, base=run.base)
    assert (report.problem, report.adapters[0]["lora_alpha"]) == (None, None)
    assert fsdp_convert.diff(first, second, base=run.base).identical


def test_an_alpha_that_an_old_release_made_up_is_not_merged_until_it_is_corrected(start):
    run = start()
    folder = Path(run.convert(run.save(), lora_alpha=8).output)
    _edit(folder, "conversion.json", guessed_lora_alpha=8)
    with pytest.raises(ModelError, match="--lora-alpha"):
        run.convert(folder, merge=True)
    run.assert_merged(run.convert(folder, merge=True, lora_alpha=ALPHA))
    _edit(folder, lora_alpha=ALPHA)
    fsdp_convert.verify(folder, strict=True)
    run.assert_merged(run.convert(folder, merge=True))


@pytest.mark.parametrize("alpha", [..., None])
def test_a_config_without_an_alpha_does_not_get_pefts_default(start, alpha):
    run = start("rslora")
    checkpoint = run.save(config=True)
    _edit(checkpoint, lora_alpha=alpha)
    with pytest.raises(ModelError, match="--lora-alpha"):
        run.convert(checkpoint)
    run.assert_merged(run.convert(checkpoint, merge=True, lora_alpha=ALPHA))


@pytest.mark.parametrize(
    "fields",
    [
        {"r": "4", "lora_alpha": " 12.0", "use_rslora": "false", "lora_dropout": "0.1", "lora_bias": "False"},
        {"r": 4.0, "peft_type": "lora", "task_type": "causal_lm", "base_model_name_or_path": "base\0"},
        dict.fromkeys(("peft_type", "lora_dropout", "bias", "rank_pattern", "alpha_pattern")),
    ],
)
def test_a_configs_values_may_be_spelt_in_another_type(start, fields):
    run = start()
    _edit(checkpoint := run.save(config=True), **fields)
    run.assert_adapter(run.convert(checkpoint))


@pytest.mark.parametrize(
    ("field", "value"), [("r", None), ("r", 4.5), ("r", True), ("lora_alpha", "twelve"), ("use_rslora", "perhaps")]
)
def test_a_configs_senseless_value_is_named(start, field, value):
    run = start()
    _edit(checkpoint := run.save(config=True), **{field: value})
    with pytest.raises(ModelError, match=f"adapter_config.json.* {field} {value!r}"):
        run.convert(checkpoint)


def test_a_given_config_replaces_a_damaged_one(start):
    run = start()
    saved = run.save(config=True) / "adapter_config.json"
    given = saved.rename(run.folder / "given.json")
    saved.write_text(given.read_text()[:40])
    run.assert_adapter(run.convert(saved.parent, adapter_config=given))


def test_a_config_in_the_run_folder_is_found(start, tmp_path):
    run = start("rslora")
    run.model.peft_config["default"].save_pretrained(tmp_path / "run")
    run.save().rename(tmp_path / "run" / "checkpoint-5")
    run.assert_adapter(run.convert(tmp_path / "run"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 8}, "r=8.*r=4"),
        ({"target_modules": ["q_proj"]}, "v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "k_proj"),
        ({"target_modules": ["nothing"]}, "nothing"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"peft_type": "UNHEARD_OF"}, "UNHEARD_OF"),
        ({"layer_replication": [[1, 2], [0, 1]]}, "layer_replication"),
    ],
)
def test_a_config_that_contradicts_the_checkpoint_is_refused_showing_both(start, fields, message):
    run = start()
    file = _edit(run.save(config=True), **fields)
    with pytest.raises(ConversionError, match=message):
        run.convert(run.save(), adapter_config=file)


@pytest.mark.parametrize("style", STYLES)
def test_a_config_that_omits_a_trained_module_never_drops_it(start, style):
    run = start("saved-norms")
    checkpoint = run.save(style, config=True)
    _edit(checkpoint, modules_to_save=None)
    if style == "with-base":
        with pytest.raises(ConversionError, match="modules_to_save"):
            run.convert(checkpoint, merge=True)
    else:
        run.assert_merged(run.convert(checkpoint, merge=True))


def test_an_alpha_that_contradicts_the_saved_config_is_refused_showing_both(start):
    run = start()
    with pytest.raises(ConversionError, match=r"--lora-alpha.* 5.*adapter_config\.json.* 12"):
        run.convert(run.save(config=True), lora_alpha=5)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["tokens", "ia3", "adalora", "torch-attention"])
def test_what_is_not_plain_lora_needs_its_config(start, name, style):
    run = start(name)
    with pytest.raises(ConversionError, match="--adapter-config"):
        run.convert(run.save(style), merge=True)


def test_a_variant_that_the_installed_peft_does_not_know_is_not_merged(start):
    run = start()
    _edit(checkpoint := run.save(config=True), use_next_years_lora=True)
    assert written_config(run.convert(checkpoint))["use_next_years_lora"]
    with pytest.raises(ConversionError, match=r"use_next_years_lora.*peft"):
        run.convert(checkpoint, merge=True)


@needs("peft", "0.22", "earlier versions scale MultiheadAttention in one way only")
def test_a_config_from_an_old_peft_merges_as_peft_loads_it(start):
    run = start("torch-attention")
    run.model.save_pretrained(folder := run.new_folder("peft"))
    _edit(folder, peft_version=...)
    with pytest.warns(UserWarning, match="doubled"):
        run.model = peft.PeftModel.from_pretrained(run.untrained(), folder)
    run.assert_merged(run.convert(folder, merge=True))


def _with_second_adapter(start):
    run = start(Scenario(lora(modules_to_save=["lm_head"]), adapter_name="policy"))
    run.model.add_adapter("reference", lora(lora_alpha=3, modules_to_save=["norm"])())
    run.model.set_adapter("reference")
    train(run.model)
    run.model.set_adapter("policy")
    return run


def test_of_several_adapters_the_trained_one_is_taken_unless_another_is_named(start):
    run = _with_second_adapter(start)
    checkpoint = run.save("with-base")
    report = run.convert(checkpoint)
    run.assert_adapter(report)
    assert "reference" in note_text(report, "other-adapters")
    run.model.set_adapter("reference")
    run.assert_adapter(run.convert(checkpoint, adapter_name="reference", lora_alpha=3))
    run.assert_merged(run.convert(checkpoint, adapter_name="reference", lora_alpha=3, merge=True))


def test_several_adapters_with_no_sign_of_which_need_a_name_that_exists(start):
    run = _with_second_adapter(start)
    checkpoint = run.save("with-base", optimizer=False)
    with pytest.raises(ConversionError, match=r"policy, reference.*--adapter-name"):
        run.convert(checkpoint)
    with pytest.raises(ConversionError, match=r"other.*policy, reference"):
        run.convert(checkpoint, adapter_name="other")


def test_one_adapters_alpha_is_not_taken_for_anothers(start):
    run = start()
    run.model.add_adapter("reference", lora(lora_alpha=3)())
    with pytest.raises(ConversionError, match="--lora-alpha"):
        run.convert(run.save("with-base", config=True), adapter_name="reference", merge=True)
