"""The `forward` level and `--prompt`."""

import re

import pytest
import torch
import transformers as tf

from fsdp_convert.checks import streaming
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.architecture import ModelSpec
from fsdp_convert.libraries.transformers.architecture import TransformersModel
from fsdp_convert.libraries.transformers.inputs import TEXT
from fsdp_convert.tensors.lazy import InMemory
from tests.skeleton.bench import STACK, TOKENS, Bench, bert, gpt2, inputs_for, qwen2_vl, wav2vec2, whisper
from tests.training import models

CPU = torch.device("cpu")


def _checks(report):
    return {check.name: check for check in report.checks}


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**STACK, image_size=8, patch_size=4))


def clip():
    vision = STACK | {"image_size": 8, "patch_size": 4}
    return tf.CLIPModel(tf.CLIPConfig(text_config=TOKENS | STACK, vision_config=vision, projection_dim=8))


def t5_classifier():
    return tf.T5ForSequenceClassification(models.t5().config)


@pytest.fixture
def everything_streams(monkeypatch):
    """Tiny tensors would otherwise just be loaded, and read in one band."""
    monkeypatch.setattr(streaming, "_SMALL", 0)
    monkeypatch.setattr(streaming, "_ROWS_NUMEL", 100)


@pytest.mark.usefixtures("everything_streams")
@pytest.mark.parametrize(
    "build", [models.tied_llama, models.mixtral, models.t5, models.deberta, models.llava, bert, gpt2, whisper, wav2vec2]
)
def test_a_streamed_model_computes_what_the_live_one_does(build):
    live = build().eval()
    architecture = TransformersModel(live.config.to_dict(), type(live).__name__, "base")
    spec = ModelSpec(architecture, {name: InMemory(tensor) for name, tensor in live.state_dict().items()})
    streamed = streaming.streamed_model(spec, CPU)
    with torch.no_grad():
        torch.testing.assert_close(streamed(**inputs_for(live)).logits, live(**inputs_for(live)).logits)
    assert all(isinstance(parameter, streaming.Streamed) for parameter in streamed.parameters())


@pytest.mark.usefixtures("everything_streams")
@pytest.mark.parametrize("build", [models.t5, t5_classifier, whisper, wav2vec2, vit, clip, models.llava, qwen2_vl])
def test_every_kind_of_model_is_run(tmp_path, build):
    bench = Bench(tmp_path).publish(build())
    checks = _checks(bench.convert(bench.train(), strict=True))
    assert checks["forward"].status == "passed"
    assert ("vision" in checks) == (build in (clip, models.llava, qwen2_vl))


@pytest.mark.usefixtures("everything_streams")
def test_no_embedding_linear_layer_or_set_of_experts_is_read_whole(tmp_path, monkeypatch):
    shapes, read_whole = set(), streaming._whole
    monkeypatch.setattr(streaming, "_whole", lambda tensor: shapes.add(tensor.shape) or read_whole(tensor))
    bench = Bench(tmp_path).publish(models.mixtral())
    bench.convert(bench.train(), strict=True)
    assert shapes == {(16,)}  # the norms


def test_the_loss_is_the_live_model_s(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live, ids = bench.train(), models.tokenizer()(TEXT, return_tensors="pt").input_ids[:, :16]
    report = bench.convert(live)
    [ours] = map(float, re.findall(r"\d+\.\d+", _checks(report)["forward"].detail))
    assert ours == pytest.approx(live(ids, labels=ids).loss.item(), abs=0.006)


@pytest.mark.parametrize(
    ("build", "part", "phrase"),
    [(models.llama, "mlp", "The converted model"), (models.llava, "multi_modal_projector", "vision tower")],
)
def test_finite_weights_that_compute_nan_are_refused(tmp_path, build, part, phrase):
    bench = Bench(tmp_path).publish(build())
    state = {name: t * 1e30 if part in name else t for name, t in bench.train().state_dict().items()}
    with pytest.raises(VerificationError, match=f"{phrase} gives NaN"):
        bench.convert(state)
    assert not bench.output.exists()
    assert bench.convert(state, verify="tensors").status == "written"


def test_a_model_that_cannot_run_is_reported_and_never_passed(tmp_path, monkeypatch):
    def needs_a_kernel(*_, **__):
        raise ImportError("no flash_attn")

    bench = Bench(tmp_path).publish(models.llama())
    monkeypatch.setattr(tf.models.llama.modeling_llama.LlamaMLP, "forward", needs_a_kernel)
    with pytest.raises(VerificationError, match="flash_attn"):
        bench.convert(bench.train(), strict=True)
    check = _checks(bench.convert(bench.train()))["forward"]
    assert check.status == "not run"
    assert "no flash_attn" in check.detail


@pytest.mark.usefixtures("everything_streams")
@pytest.mark.parametrize(
    "forward", [lambda self, x: self.up_proj(x[..., :-1]), lambda self, x: x @ self.up_proj.weight], ids=["linear", "@"]
)
def test_a_model_that_misuses_a_streamed_weight_is_not_run(tmp_path, monkeypatch, forward):
    bench = Bench(tmp_path).publish(models.llama())
    live = bench.train()
    monkeypatch.setattr(tf.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    assert _checks(bench.convert(live))["forward"].status == "not run"


@pytest.mark.usefixtures("everything_streams")
def test_a_fault_of_ours_beneath_the_model_s_code_is_an_error(tmp_path, monkeypatch):
    bench = Bench(tmp_path).publish(models.llama())
    monkeypatch.setattr(streaming, "_ROWS_NUMEL", None)
    with pytest.raises(VerificationError, match="--verify tensors") as refusal:
        bench.convert(bench.train())
    assert isinstance(refusal.value.__cause__, TypeError)
    assert not bench.output.exists()


def test_a_tensor_beyond_free_memory_is_not_read():
    with pytest.raises(MemoryError):
        streaming.require_memory(1 << 60, "one tensor")


@pytest.mark.sampled(1)
@pytest.mark.usefixtures("everything_streams")
@pytest.mark.parametrize("build", [models.llama, models.t5])
def test_a_prompt_gets_the_live_model_s_greedy_continuation(tmp_path, build):
    bench = Bench(tmp_path).publish(build())
    live, tokenizer = bench.train(), models.tokenizer()
    ids = tokenizer("Once</s>", return_tensors="pt").input_ids  # as the chat template has it
    tokens = live.generate(ids, max_new_tokens=16, do_sample=False)[0]
    expected = tokenizer.decode(tokens if build is models.t5 else tokens[ids.shape[1] :], skip_special_tokens=True)
    assert _checks(bench.convert(live, prompt="Once"))["prompt"].detail == expected


@pytest.mark.parametrize(("template", "prompt"), [(None, "Once"), (models.CHAT_TEMPLATE, "<s>Once")])
def test_a_prompt_is_taken_as_typed_without_a_template_or_with_special_tokens_of_its_own(tmp_path, template, prompt):
    bench, tokenizer = Bench(tmp_path).publish(models.llama()), models.tokenizer()
    (bench.base / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(bench.base)
    live, ids = bench.train(), tokenizer(prompt, return_tensors="pt").input_ids
    tokens = live.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
    detail = _checks(bench.convert(live, prompt=prompt))["prompt"].detail
    assert detail == tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_prompt_ends_at_any_of_the_output_s_stop_tokens(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    live, tokenizer = bench.train(), models.tokenizer()
    first = live(tokenizer("Once</s>", return_tensors="pt").input_ids).logits[0, -1].argmax().item()
    tf.GenerationConfig(eos_token_id=[2, first]).save_pretrained(bench.base)
    assert _checks(bench.convert(live, prompt="Once"))["prompt"].detail == tokenizer.decode([first])


def test_a_prompt_does_not_apply_to_a_classifier(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertForSequenceClassification))
    assert _checks(bench.convert(bench.train(), prompt="Once"))["prompt"].status == "not applicable"
