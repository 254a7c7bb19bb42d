"""sentence-transformers' bi-encoders and cross-encoders, whole and with LoRA."""

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.libraries.training import moved, run_usage
from tests.skeleton.bench import STACK, TOKENS, Bench, bert, edit_json
from tests.training.assertions import codes

sentence_transformers = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
TEXTS = ["w5 w6 w7", "w9"]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path).publish(bert(tf.BertModel))


@pytest.fixture
def encoder(bench):
    """CLS pooling, a Dense layer and a prompt, saved untrained as the base."""
    chain = [modules.Transformer(str(bench.base)), modules.Pooling(16, "cls"), modules.Dense(16, 6)]
    model = sentence_transformers.SentenceTransformer(modules=chain, prompts={"query": "w8 "}, device="cpu")
    bench.base = bench.base.with_name("pipeline")
    model.save(str(bench.base), create_model_card=False)
    return model


def loaded(report):
    return run_usage(report, sentence_transformers=sentence_transformers)["model"]


def assert_embeds_alike(report, live):
    found, expected = (model.encode(TEXTS, prompt_name="query") for model in (loaded(report), live))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_every_module_is_kept_with_its_trained_weights(bench, encoder):
    assert_embeds_alike(bench.convert(moved(encoder), strict=True, verify="full"), encoder)


@pytest.mark.parametrize("merge", [False, True])
def test_lora_keeps_the_modules_too(bench, encoder, merge):
    encoder.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query"]))
    assert_embeds_alike(bench.convert(moved(encoder, 0.1), lora_alpha=6, merge=merge, strict=True), encoder)


@pytest.mark.parametrize("merge", [False, True])
def test_peft_may_wrap_the_whole_pipeline(bench, encoder, merge):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query"], modules_to_save=["linear"])
    wrapped = moved(peft.get_peft_model(encoder, config), 0.1)
    assert_embeds_alike(bench.convert(wrapped, lora_alpha=6, merge=merge, strict=True), encoder)


def test_a_module_that_the_base_does_not_describe_is_refused(bench, encoder):
    encoder[2] = modules.Dense(16, 4)
    with pytest.raises(fsdp_convert.ModelError, match=r"2_Dense.*2\.linear"):
        bench.convert(moved(encoder))


def test_modules_that_no_file_lists_draw_a_warning(bench, encoder):
    report = bench.convert(moved(encoder), base=bench.base.with_name("base"))
    assert "pipeline-assumed" in codes(report, "warning")


def test_a_classifier_from_an_embedding_model_gets_no_pooling(bench, encoder):
    bench.convert(bench.train(tf.BertForSequenceClassification))
    assert not (bench.output / "modules.json").exists()


@pytest.mark.parametrize("lora", [False, True])
def test_a_cross_encoder_gives_the_live_scores(tmp_path, lora):
    bench = Bench(tmp_path).publish(bert(tf.BertForSequenceClassification, num_labels=1))
    live = sentence_transformers.CrossEncoder(str(bench.base), device="cpu", activation_fn=torch.nn.Tanh())
    live.save(str(bench.base), create_model_card=False)
    if lora:
        live.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query"], modules_to_save=["classifier"]))
    report = bench.convert(moved(live, 0.1), lora_alpha=6 if lora else None)
    torch.testing.assert_close(loaded(report).predict([TEXTS]), live.predict([TEXTS]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_decoder_keeps_its_pooling_though_the_base_names_a_language_model(tmp_path, is_listed):
    bench = Bench(tmp_path).publish(tf.LlamaForCausalLM(tf.LlamaConfig(**TOKENS | STACK, tie_word_embeddings=True)))
    live = sentence_transformers.SentenceTransformer(str(bench.base), device="cpu")
    if is_listed:
        live.append(modules.Normalize())
        live.save(str(bench.base), create_model_card=False)
        edit_json(bench.base / "config.json", architectures=["LlamaForCausalLM"])
    report = bench.convert(moved(live), strict=True)
    torch.testing.assert_close(loaded(report).encode(TEXTS[0]), live.encode(TEXTS[0]), rtol=1e-4, atol=1e-5)


def test_a_cross_encoder_from_an_embedding_model_keeps_its_head(bench, encoder):
    live = bench.train(tf.BertForSequenceClassification, num_labels=1)
    bench.convert({f"0.model.{name}": tensor for name, tensor in live.state_dict().items()})
    bench.assert_gives(live)


def test_lora_on_a_decoder_is_the_bare_models(tmp_path):
    bench = Bench(tmp_path).publish(tf.LlamaForCausalLM(tf.LlamaConfig(**TOKENS | STACK)))
    live = sentence_transformers.SentenceTransformer(str(bench.base), device="cpu")
    live.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"]))
    report = bench.convert(moved(live, 0.1), lora_alpha=6, strict=True)
    torch.testing.assert_close(loaded(report).encode(TEXTS[0]), live.encode(TEXTS[0]), rtol=1e-4, atol=1e-5)


def test_a_cross_encoders_adapter_may_leave_the_head_frozen(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertForSequenceClassification, num_labels=1))
    live = sentence_transformers.CrossEncoder(str(bench.base), device="cpu")
    live.save(str(bench.base), create_model_card=False)
    live.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query"]))
    report = bench.convert({key: t for key, t in moved(live, 0.1).state_dict().items() if "lora_" in key}, lora_alpha=6)
    torch.testing.assert_close(loaded(report).predict([TEXTS]), live.predict([TEXTS]), rtol=1e-4, atol=1e-5)


def test_verify_refuses_an_output_that_has_lost_its_modules(bench, encoder):
    bench.convert(moved(encoder), verify="tensors")
    (bench.output / "modules.json").unlink()
    with pytest.raises(fsdp_convert.VerificationError, match=r"modules\.json"):
        fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base)
