"""Saves of Megatron-LM's own training code, against the logits that the live model gave.

`make test-trainers` makes them afresh, and names their folder in TRAINER_SAVES.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file

import fsdp_convert
from fsdp_convert.errors import CheckpointError, ModelError
from tests.key_mappings.test_real_saves import ARCHIVES
from tests.key_mappings.trainers.megatron_lm import RELEASES
from tests.key_mappings.trainers.saving import VOCAB
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.synthetic import write_dcp

STEP = "run/iter_0000100"
TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def saves(tmp_path_factory) -> Path:
    root = tmp_path_factory.mktemp("megatron")
    for release in RELEASES:
        with tarfile.open(ARCHIVES / f"{release}.tar.xz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(root / release)
    return root


@pytest.fixture
def copy(saves, tmp_path):
    return lambda name, release="megatron-0.21.0": Path(shutil.copytree(saves / release / name, tmp_path / "case"))


def convert(case: Path, **options):
    given = {"base": case / "base", "output": case / "out", "dtype": "float32", "verify": "tensors"}
    return fsdp_convert.convert(case / "run", **given | options)


def error_of(case: Path) -> float:
    """The output's largest difference from the live logits, relative to the largest of them."""
    model, report = tf.AutoModelForCausalLM.from_pretrained(case / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    probe = load_file(case / "logits.safetensors")
    with torch.no_grad():
        logits = model(probe["input_ids"]).logits[..., :VOCAB]
    return float((logits - probe["logits"]).abs().max() / probe["logits"].abs().max())


def rows(case: Path) -> int:
    return len(tensors_on_disk(case / "out")["model.embed_tokens.weight"])


def edit_run_config(case: Path, section: str, **settings) -> None:
    sections = yaml.safe_load((file := case / STEP / "run_config.yaml").read_text())
    sections[section] |= settings
    file.write_text(yaml.safe_dump(sections))


def edit_base(case: Path, **settings) -> None:
    file = case / "base" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def save_tokenizer(folder: Path, size: int) -> Path:
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    words = Tokenizer(WordLevel({f"w{number}": number for number in range(size)}, unk_token="w0"))
    tf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def save_again(case: Path, rename=lambda name: name, **more: torch.Tensor) -> None:
    """Replace the step with a plain DCP of its weights, which records no settings."""
    fsdp_convert.convert(case / "run", raw=True, output=case / "raw")
    weights = {rename(name): tensor for name, tensor in tensors_on_disk(case / "raw").items()}
    shutil.rmtree(case / STEP)
    write_dcp({"model": weights | more}, case / STEP, 2)


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in RELEASES[release]])
def test_the_output_gives_the_live_logits(copy, release, name):
    report = convert(case := copy(name, release), strict=True)
    assert error_of(case) < TOLERANCE
    assert rows(case) == VOCAB and "padding-cut" in codes(report)
    assert [check.status for check in report.checks if check.name == "settings"] == ["passed"]


def test_the_same_weights_without_the_runs_row_order_give_other_logits(copy):
    edit_run_config(case := copy("qwen3_interleaved"), "model", rotary_interleaved=False)
    convert(case)
    assert error_of(case) > 0.01


def test_ungrouped_query_key_and_value_rows_give_other_logits(copy):
    targets = [f"model.layers.{{n}}.self_attn.{part}_proj" for part in "qkv"]
    names = {"decoder.layers.{n}.self_attention.linear_qkv": {"to": targets, "steps": ["split_qkv"]}}
    ((case := copy("llama_fsdp")) / "names.yaml").write_text(yaml.safe_dump({"names": names}))
    convert(case, names=case / "names.yaml")
    assert error_of(case) > 0.01


def test_transformer_engines_names_and_grouped_experts(copy):
    def fused(name: str) -> str:
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        return re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.weight)", r"\2\1", name)

    state = {"module.decoder.layers.0.self_attention.linear_proj._extra_state": torch.zeros(5, dtype=torch.uint8)}
    save_again(case := copy("qwen3_moe_fsdp"), fused, **state)
    report = convert(case)
    assert error_of(case) < TOLERANCE
    assert rows(case) == VOCAB and "padding-assumed" in codes(report, "assumption")


def test_zero_centred_norms_get_their_one(copy):
    convert(case := copy("qwen3_interleaved"), output=case.parent / "plain")
    edit_run_config(case, "model", layernorm_zero_centered_gamma=True)
    convert(case)
    plain = tensors_on_disk(case.parent / "plain")
    assert_same_tensors(tensors_on_disk(case / "out"), {name: t + ("norm" in name) for name, t in plain.items()})


@pytest.mark.parametrize(
    ("release", "settings", "named"),
    [
        ("megatron-0.18.0", {"rms_norm_eps": 1e-6}, "layernorm_epsilon"),
        ("megatron-0.21.0", {"norm_topk_prob": False}, "moe_router_pre_softmax"),
    ],
)
def test_a_config_that_computes_otherwise_than_the_run_is_refused(copy, release, settings, named):
    edit_base(case := copy("qwen3_moe", release), **settings)
    with pytest.raises(ModelError, match=named):
        convert(case)
    with pytest.raises(ModelError, match=named):
        fsdp_convert.load_model(case / "run", base=case / "base")
    convert(case, skip_check=["settings"])


def test_experts_whose_rows_may_be_interleaved_are_refused(copy):
    edit_run_config(case := copy("qwen3_moe"), "model", moe_mlp_glu_interleave_size=4)
    with pytest.raises(ModelError, match="moe_mlp_glu_interleave_size"):
        convert(case)


def test_an_unknown_tensor_of_a_layer_is_refused(copy):
    factor = {"module.decoder.layers.0.self_attention.linear_proj.adapter.linear_in.weight": torch.randn(2, 32)}
    save_again(case := copy("llama_fsdp"), **factor)
    with pytest.raises(ModelError, match="linear_in"):
        convert(case)


def test_tokens_added_within_the_padding_keep_their_rows(copy):
    case = copy("llama_tensor_parallel")
    save_tokenizer(case / "base", VOCAB)
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        convert(case, tokenizer=save_tokenizer(case / "trained", VOCAB + 2))
    (case / "trained").rename(case / STEP / "tokenizer")  # where Megatron saves it
    convert(case)
    assert rows(case) >= VOCAB + 2 and error_of(case) < TOLERANCE


def test_more_rows_than_padding_explains_are_kept(copy):
    edit_run_config(case := copy("llama_tensor_parallel"), "model", make_vocab_size_divisible_by=2)
    convert(case)
    assert rows(case) == 32


def test_a_base_whose_own_padding_is_larger_takes_the_runs_size(copy):
    edit_base(case := copy("qwen2_pipeline_tied"), vocab_size=40)
    convert(case)
    assert rows(case) == 24 and error_of(case) < TOLERANCE


def test_a_step_after_the_trackers_is_passed_over_and_the_run_config_names_the_base(copy):
    edit_run_config(case := copy("llama_tensor_parallel"), "model", hf_model_id=str(case / "base"))
    shutil.copytree(case / STEP, case / "run" / "iter_0000200")
    assert "step-skipped" in codes(convert(case, base=None), "warning")
    assert not fsdp_convert.verify(case / "out", against=case / STEP).failure


@pytest.mark.parametrize("name", ["qwen3_moe", "llama_fsdp"])
def test_only_the_weights_resume(copy, name):
    given = {"base": (case := copy(name)) / "base", "output": case / "out"}
    with pytest.raises(CheckpointError, match=r"Megatron.*--weights-only"):
        fsdp_convert.prepare_resume(case / "run", **given)
    fsdp_convert.prepare_resume(case / "run", weights_only=True, **given)
    assert error_of(case) < 0.05  # in bfloat16
