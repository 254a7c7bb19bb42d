"""Adapters as real trainers and PEFT leave them, through the command line and `load_model`."""

import peft
import pytest
import transformers

import fsdp_convert
from tests.lora.runs import STYLES, lora, train
from tests.training import models
from tests.training.assertions import assert_same_adapter, assert_same_logits, assert_same_model
from tests.training.loop import STEPS
from tests.training.recipe import Recipe
from tests.training.recipes.trainer import with_trainer
from tests.training.starting import pretrained, with_added_tokens, with_lora


def _with_callback():
    """Trainer gives every instance the callbacks in this list, and the recipe's own process may change it."""

    class WithTokenizer(fsdp_convert.SaveConfigCallback):
        def on_save(self, *arguments, **objects):
            tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
            super().on_save(*arguments, **objects | {"processing_class": tokenizer})

    transformers.trainer.DEFAULT_CALLBACKS.append(WithTokenizer)
    fields = {"use_rslora": True, "modules_to_save": ["embed_tokens", "lm_head"]}
    return with_trainer(lambda: with_lora(with_added_tokens(pretrained(models.llama)), "__train__", **fields))


def test_the_callback_leaves_a_real_fsdp_run_that_needs_no_flag_and_no_guess(case, cli):
    made = case(Recipe("lora-with-callback", _with_callback, "adapter", world_size=2))
    cli(made.checkpoint, "--strict").succeeded()
    assert_same_adapter(made, cli.cwd / f"hf-checkpoint-{STEPS}")
    cli(made.checkpoint, "--merge", "--strict", "-o", "merged").succeeded()
    assert_same_model(made, cli.cwd / "merged", tolerance=1e-5)
    assert "<tool>" in transformers.AutoTokenizer.from_pretrained(cli.cwd / "merged").get_vocab()


def test_the_callback_saves_each_adapters_own_config(start, tmp_path):
    run = start()
    run.model.add_adapter("second", lora(lora_alpha=3)())
    run.model.set_adapter("second")
    train(run.model)
    checkpoint = run.save("with-base").rename(tmp_path / "checkpoint-0")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    fsdp_convert.SaveConfigCallback().on_save(arguments, transformers.TrainerState(), None, model=run.model)
    for name in ("second", "default"):
        run.model.set_adapter(name)
        run.assert_merged(run.convert(checkpoint, base=None, adapter_name=name, merge=True))


def test_the_main_job_prints_lines_that_load_the_adapter(case, cli):
    made = case("lora-added-tokens")
    (report,) = cli(*made.arguments(), "--peft", "--json", "-o", cli.cwd / "out").succeeded().json_lines()
    assert_same_adapter(made, cli.cwd / "out")
    scope = {"transformers": transformers, "peft": peft}
    exec("\n".join(report["usage"]), scope)
    assert_same_logits(made, scope["model"])


@pytest.mark.parametrize(
    ("name", "safe"), [("dora", False), ("named", True), ("resized-saved", True), ("bert-tagger", True), ("ia3", False)]
)
def test_an_ordinary_peft_folder_merges_with_no_other_flag(start, name, safe):
    run = start(name)
    run.model.save_pretrained(folder := run.new_folder("peft"), safe_serialization=safe)
    run.assert_merged(fsdp_convert.convert(folder, merge=True, output=run.new_folder("out"), verify="tensors"))


@pytest.mark.parametrize("name", ["plain", "saved-norms", "tied-both"])
def test_an_adapter_added_by_transformers_itself_comes_back(start, name):
    run = start(name)
    run.model = run.untrained()
    run.model.add_adapter(run.scenario.config(), "own")
    train(run.model)
    for state in (run.model.state_dict(), run.model.get_adapter_state_dict()):
        checkpoint = run.save(state=state)
        run.assert_merged(run.convert(checkpoint, merge=True))
        run.assert_adapter(run.convert(checkpoint))


@pytest.mark.parametrize("name", ["tied-embedding", "ia3"])
def test_the_fullest_verification_passes(start, name):
    run = start(name)
    checkpoint = run.save(config=True)
    for merge in (False, True):
        assert {check.status for check in run.convert(checkpoint, merge=merge, verify="full").checks} == {"passed"}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    "name", ["dora", "resized-tied-saved", "tokens-tied", "experts", "bert-classifier", "pissa", "ia3"]
)
@pytest.mark.slow
def test_load_model_gives_a_peft_model_or_its_merge(start, name, style):
    run = start(name)
    checkpoint = run.save(style, config=True)
    model = fsdp_convert.load_model(checkpoint, base=run.base, device="cpu")
    assert isinstance(model, peft.PeftModel)
    run.assert_same_outputs(model)
    merged = fsdp_convert.load_model(checkpoint, base=run.base, device="cpu", merge=True)
    assert type(merged) is run.model_class
    run.assert_same_outputs(merged)


@pytest.mark.parametrize("flag", ["peft", "merge"])
def test_adapter_flags_on_a_full_model_are_refused(start, flag):
    run = start()
    checkpoint = run.save(state=run.untrained().state_dict(), optimizer=False)
    with pytest.raises(fsdp_convert.ConversionError, match=f"--{flag}"):
        run.convert(checkpoint, **{flag: True})
