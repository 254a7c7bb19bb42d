"""Adapters for servers: factors for each expert, and the notes on what a server cannot take."""

import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert import ConversionError, VerificationError
from tests.lora.runs import STYLES, Scenario, lora, written_config
from tests.lora.scenarios import qwen_moe
from tests.training.assertions import codes, tensors_on_disk
from tests.training.versions import needs

splits = needs("peft", "0.22", "earlier versions cannot load each expert's factors")
_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


def _served(run, report):
    """The base's files plus each module's own update, scaled as a server reads the config."""
    config, factors, weights = written_config(report), tensors_on_disk(Path(report.output)), tensors_on_disk(run.base)
    for key in [key for key in factors if "lora_A" in key]:
        module = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        rank, alpha = (
            next((value for end, value in config[patterns].items() if re.fullmatch(rf"(.*\.)?{end}", module)), usual)
            for patterns, usual in (("rank_pattern", config["r"]), ("alpha_pattern", config["lora_alpha"]))
        )
        assert len(factors[key]) == rank
        weights[f"{module}.weight"] += alpha / rank * factors.pop(key.replace("lora_A", "lora_B")) @ factors.pop(key)
    assert not factors
    folder = shutil.copytree(run.base, run.new_folder("served"))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return run.model_class.from_pretrained(folder)


@splits
@pytest.mark.parametrize(
    "scenario",
    [
        "experts",
        "experts-one",
        "experts-by-old-names",
        "experts-all-linear",
        Scenario(lora(**_EXPERTS, use_rslora=True), qwen_moe),
        Scenario(lora(**_EXPERTS, rank_pattern={"down_proj": 2}, alpha_pattern={"q_proj": 5}), qwen_moe),
        Scenario(lora(**_EXPERTS | {"target_parameters": ["1.mlp.experts.gate_up_proj"]}), qwen_moe),
    ],
)
def test_split_experts_give_the_live_model_in_a_server_and_in_peft(start, scenario):
    run = start(scenario)
    report = run.convert(run.save(config=True), split_experts=True, strict=True)
    assert not {"experts-fused", "vllm-unsupported", "untrained-modules"} & codes(report)
    run.assert_same_outputs(_served(run, report))
    run.assert_adapter(report)


@splits
@pytest.mark.parametrize("style", STYLES)
def test_a_split_adapter_verifies_merges_and_loses_nothing(start, style):
    run = start("experts")
    checkpoint = run.save(style)
    fused, split = (run.convert(checkpoint, split_experts=flag, verify="full") for flag in (False, True))
    assert "experts-fused" in codes(fused)
    losses = [
        fsdp_convert.verify(r.output, against=checkpoint, base=run.base).only_in_checkpoint for r in (fused, split)
    ]
    assert losses[0] == losses[1]
    run.assert_merged(fsdp_convert.convert(split.output, merge=True, output=run.new_folder("out")))
    other = run.save(style, state={key: 1.5 * t if "lora_B" in key else t for key, t in run.state(style).items()})
    with pytest.raises(VerificationError, match="experts"):
        fsdp_convert.verify(split.output, against=other, base=run.base)


@splits
def test_experts_that_the_base_keeps_fused_cannot_be_split(start):
    run = start("experts-transposed")
    assert "experts-fused" not in codes(run.convert(run.save()))
    with pytest.raises(ConversionError, match="GptOssForCausalLM"):
        run.convert(run.save(), split_experts=True)


def test_split_experts_leaves_any_other_adapter_as_it_is(start):
    run = start()
    report = run.convert(run.save(), split_experts=True)
    assert "option-ignored" in codes(report)
    run.assert_adapter(report)


@pytest.mark.parametrize(
    ("name", "is_served"),
    [
        *((name, True) for name in ("plain", "rslora", "rank-pattern", "embedding", "llama-classifier")),
        *((name, False) for name in ("dora", "pissa", "bias-all", "saved-norms", "tokens", "resized-frozen", "ia3")),
    ],
)
def test_the_summary_says_what_vllm_does_not_serve(start, name, is_served):
    run = start(name)
    assert ("vllm-unsupported" not in codes(run.convert(run.save(config=True)))) == is_served
