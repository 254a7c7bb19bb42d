"""Checkpoints from trainers' own model code, against the logits that the live model gave.

`make test-trainers` makes them afresh, and names their folder in TRAINER_SAVES.
"""

import os
import tarfile
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

import fsdp_convert
from tests.key_mappings.trainers.saving import ALPHA

pytestmark = pytest.mark.slow
ARCHIVES = Path(os.environ.get("TRAINER_SAVES") or Path(__file__).parents[1] / "fixtures" / "trainers")
TOLERANCE = 1e-3  # the trainers' norms differ in their epsilon


def _cases() -> list[str]:
    found = []
    for file in sorted(ARCHIVES.glob("*.tar.xz")):
        with tarfile.open(file) as archive:
            folders = [Path(name).parent.name for name in archive.getnames() if name.endswith("probe.safetensors")]
        found += [f"{file.name.removesuffix('.tar.xz')}/{folder}" for folder in sorted(folders)]
    return found


@pytest.fixture(scope="module")
def saves(tmp_path_factory) -> Path:
    root = tmp_path_factory.mktemp("saves")
    for file in ARCHIVES.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Early 3.10 and 3.11 have no filters.
            archive.extractall(root / file.name.removesuffix(".tar.xz"))
    return root


def error_of(case: Path, output: Path, **options) -> float:
    """Convert, and return the largest difference from the live logits, relative to the largest of them."""
    try:
        tf.AutoConfig.from_pretrained(case / "base")
    except ValueError:
        pytest.skip("this version of transformers lacks the model type")
    if case.name.endswith(("lora", "dora")):
        options |= {"merge": True, "lora_alpha": ALPHA}
    fsdp_convert.convert(
        case / "step-1", base=case / "base", output=output, dtype="float32", verify="tensors", **options
    )
    model, report = tf.AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    probe = load_file(case / "probe.safetensors")
    with torch.no_grad():
        return float((model(probe["input_ids"]).logits - probe["logits"]).abs().max() / probe["logits"].abs().max())


@pytest.mark.parametrize("name", _cases())
def test_the_output_gives_the_live_logits(saves, name, tmp_path):
    assert error_of(saves / name, tmp_path / "out") < TOLERANCE


WRONG = {
    "torchtitan-0.4.0/llama3": "treat_as: qwen3",
    "torchtitan-0.3.0/qwen3": "treat_as: llama",
    "torchtune-0.6.1/llama": "treat_as: qwen2",
    "torchtune-0.6.1/qwen2": "treat_as: llama",
    "torchtune-0.6.1/llama_lora": "names:\n  layers.{n}.attn.q_proj.lora_b.weight: "
    "model.layers.{n}.self_attn.q_proj.lora_B.weight",
    "torchtitan-0.4.0/gpt_oss": "names:\n  layers.{n}.feed_forward.routed_experts.w2.weight: "
    "model.layers.{n}.mlp.experts.down_proj",
    "litgpt-0.5.13/gpt_neox": "names:\n  transformer.h.{n}.attn.qkv: gpt_neox.layers.{n}.attention.query_key_value",
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_layout_of_the_right_shapes_gives_other_logits(saves, name, tmp_path):
    (tmp_path / "names.yaml").write_text(WRONG[name])
    assert error_of(saves / name, tmp_path / "out", names=tmp_path / "names.yaml") > 20 * TOLERANCE
