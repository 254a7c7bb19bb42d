"""Quantised bases: FP8, MXFP4 and nf4 are dequantised as they stream, and nothing is merged into other codes."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from fsdp_convert import ConversionError
from fsdp_convert.checkpoint.bases import Bases
from fsdp_convert.storage.store import LocalStore
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import InMemory
from fsdp_convert.tensors.quantised import Dequantised, Fp4, Fp8
from tests.lora.bitsandbytes_bases import ARCHIVE, BASES
from tests.lora.runs import STYLES, Scenario, lora, train, written_config
from tests.skeleton.bench import Bench, edit_json
from tests.training import models
from tests.training.assertions import codes, tensors_on_disk
from tests.training.versions import needs

FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
LAYER = "model.layers.0.self_attn.q_proj"
FORMS = [
    (BLOCKS, {}),
    (BLOCKS | {"weight_block_size": [16, 24]}, {"block": (16, 24), "kind": torch.float8_e8m0fnu, "scale": "scale"}),
    ({"quant_method": "mxfp8"}, {"block": (1, 1), "kind": torch.uint8}),
    (BLOCKS | {"weight_block_size": None}, {"block": (0, 0), "squeeze": True}),
    (COMPRESSED, {"block": (1, 0), "scale": "weight_scale"}),
    (COMPRESSED | {"config_groups": {"0": {"weights": {"block_structure": [8, 8]}}}}, {"scale": "weight_scale"}),
    ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, {"block": (1, 0), "scale": "weight_scale", "squeeze": True}),
    ({"quant_algo": "FP8_PB_WO"}, {"block": (1, 1), "scale": "weight_scale", "in_4d": True}),
]


def _in_blocks(weight, block, kind=torch.float32):
    """Codes, scales and the weight that they stand for. Each block's scale is drawn apart from its neighbours'."""
    block = [length or size for length, size in zip(block, weight.shape)]
    counts = [-(-size // length) for size, length in zip(weight.shape, block)]
    exponents = torch.randint(-9, -5, counts)
    scales = exponents.float().exp2() * (1 + torch.rand(counts) if kind == torch.float32 else 1)
    spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes, (exponents + 127).to(kind) if kind == torch.uint8 else scales.to(kind), codes.float() * spread


def quantise(run, declaration, block=(8, 8), scale="weight_scale_inv", kind=torch.float32, squeeze=False, in_4d=False):
    """Publish the run's base quantised, and train again on the weights that its codes stand for."""
    stored, plain = load_file(run.base / "model.safetensors"), {}
    for name in [name for name in stored if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        stored[name], scales, plain[name] = _in_blocks(stored[name].float(), block, kind)
        scales = scales[:, None, :, None] if in_4d else scales
        stored[name.replace("weight", scale)] = scales.squeeze() if squeeze else scales
        stored[name.replace("weight", "input_scale")] = torch.tensor(0.5)
    save_file(load_file(run.base / "model.safetensors") | plain, run.base / "model.safetensors", {"format": "pt"})
    _train_on(run, run.untrained())
    save_file(stored, run.base / "model.safetensors", {"format": "pt"})
    if declaration:
        edit_json(run.base / "config.json", quantization_config=declaration)
    return stored


def _train_on(run, model):
    run.model = peft.get_peft_model(model, run.scenario.config()).eval()
    train(run.model)


@pytest.mark.parametrize(("declaration", "form"), FORMS)
def test_fp8_is_dequantised_for_a_merge(start, declaration, form):
    run = start()
    quantise(run, declaration, **form)
    report = run.convert(run.save(), merge=True, strict=True)
    run.assert_merged(report)
    assert "quantization_config" not in written_config(report, "config.json")


def test_experts_are_dequantised_before_they_are_fused(start):
    run = start(Scenario(lora(target_modules=["q_proj"]), build=models.mixtral))
    stored = quantise(run, BLOCKS)
    report = run.convert(run.save(), merge=True)
    run.assert_merged(report)
    assert tensors_on_disk(Path(report.output)).keys() == {name for name in stored if "scale" not in name}


def test_a_declaration_is_found_in_a_file_of_its_own_and_is_not_carried(start):
    run = start()
    quantise(run, None, block=(0, 0), scale="weight_scale")
    (run.base / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    report = run.convert(run.save(), merge=True)
    run.assert_merged(report)
    assert not Path(report.output, "hf_quant_config.json").exists()


def test_a_declaration_is_found_in_a_sub_config_and_dropped(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"quantization_config": BLOCKS, "head_dim": 8}}))
    base = Bases(LocalStore()).open(tmp_path, None)
    assert base.is_quantized
    assert base.plain_config == {"text_config": {"head_dim": 8}}


@needs("transformers", "5.0", "earlier versions cannot dequantise FP8")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_fp8_values_are_those_of_transformers_and_the_default_dtype_is_the_base_s(start, dtype):
    run = start(Scenario(lora(target_modules=["q_proj"]), build=lambda: models.llama().bfloat16()))
    quantise(run, BLOCKS | {"weight_block_size": [1, 1]}, block=(1, 1))
    report = run.convert(run.save(), merge=True, dtype="float32" if dtype == torch.float32 else "auto")
    settings = tf.FineGrainedFP8Config(dequantize=True)
    theirs = run.model_class.from_pretrained(run.base, dtype=dtype, quantization_config=settings).state_dict()
    ours = {name: tensor for name, tensor in tensors_on_disk(Path(report.output)).items() if "q_proj" not in name}
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, rtol=0, atol=0)


def gpt_oss():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 67}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2, "num_experts_per_tok": 1}
    return models.randomized(tf.GptOssForCausalLM(tf.GptOssConfig(**sizes, **heads))).bfloat16()


def in_mxfp4(run):
    """Publish the run's base with random codes for its experts."""
    stored = load_file(run.base / "model.safetensors")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(stored, run.base / "model.safetensors", {"format": "pt"})
    edit_json(run.base / "config.json", without=("dtype",), quantization_config={"quant_method": "mxfp4"})
    return stored


@needs("transformers", "4.57", "earlier versions have no gpt-oss, or dequantise it only on a GPU")
def test_mxfp4_merges_as_transformers_dequantises_it(start):
    run = start(Scenario(lora(target_modules=["q_proj"]), build=gpt_oss))
    in_mxfp4(run)
    _train_on(
        run, run.model_class.from_pretrained(run.base, quantization_config=tf.Mxfp4Config(dequantize=True)).float()
    )
    run.assert_merged(run.convert(run.save(), merge=True, dtype="float32"))
    assert run.convert(run.save(), merge=True).dtype == "bfloat16"


def _on_bitsandbytes(start, folder, name):
    """A run on the values that bitsandbytes computes with, whose base is what bitsandbytes saved."""
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    run = start(Scenario(build=lambda: tf.LlamaForCausalLM.from_pretrained(folder / name / "values")))
    run.base = folder / name / "base"
    return run


@pytest.mark.parametrize("name", BASES)
def test_4_bits_merge_as_bitsandbytes_dequantises_them(start, tmp_path, name):
    run = _on_bitsandbytes(start, tmp_path, name)
    report = run.convert(run.save(), merge=True, strict=True)
    run.assert_merged(report)
    ours, theirs = tensors_on_disk(Path(report.output)), tensors_on_disk(tmp_path / name / "values")
    assert ours.keys() == theirs.keys()
    assert all(
        torch.equal(ours[key], theirs[key]) for key in theirs if not key.endswith(("q_proj.weight", "v_proj.weight"))
    )


@pytest.mark.parametrize("part", ["quant_state.bitsandbytes__nf4", "absmax", "nested_absmax"])
def test_4_bits_that_lack_a_part_are_never_merged_into(start, tmp_path, part):
    run = _on_bitsandbytes(start, tmp_path, "nf4-nested-in-bfloat16")
    stored = load_file(run.base / "model.safetensors")
    del stored[f"{LAYER}.weight.{part}"]
    save_file(stored, run.base / "model.safetensors")
    with pytest.raises(ConversionError, match=LAYER):
        run.convert(run.save(), merge=True)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_every_fp8_code_has_torch_s_value(dtype):
    every = torch.arange(256, dtype=torch.uint8)
    for some in (every.view(dtype), every[every % 128 != 127].view(dtype)):  # with and without e4m3's NaN
        assert torch.equal(Fp8((1,), dtype).decode(some).view(torch.int32), some.float().view(torch.int32))


def test_any_box_of_a_dequantised_tensor_is_that_part_of_the_whole():
    packed, scales = torch.randint(256, (2, 5, 7), dtype=torch.uint8), torch.rand(2, 3, 4)
    tensor = Dequantised(Fp4((1, 2, 4), torch.uint8), InMemory(packed), InMemory(scales), (2, 5, 14), torch.float32)
    for box in (Box((1, 1, 3), (1, 4, 8)), Box((0, 3, 1), (2, 2, 2)), Box((1, 4, 13), (1, 1, 1))):
        assert torch.equal(tensor.read(box), tensor.read()[box.slices])


@pytest.mark.parametrize(
    ("declaration", "changes", "named"),
    [
        (None, {}, "base"),
        ({"quant_method": "gptq"}, {}, "gptq"),
        ({"quant_algo": "NVFP4"}, {}, "nvfp4"),
        (COMPRESSED | {"transform_config": {"config_groups": {"R1": {}}}}, {}, "base"),
        (BLOCKS, {"weight_scale_inv": None}, LAYER),
        (BLOCKS, {"weight_scale_inv": torch.ones(7, 7)}, LAYER),
        (BLOCKS, {"weight_zero_point": torch.ones(1)}, "zero_point"),
    ],
)
def test_other_codes_serve_an_adapter_but_are_never_merged_into(start, declaration, changes, named):
    run = start()
    stored = quantise(run, declaration) | {f"{LAYER}.{name}": tensor for name, tensor in changes.items()}
    save_file({name: t for name, t in stored.items() if t is not None}, run.base / "model.safetensors")
    with pytest.raises(ConversionError, match=f"{named}.*--base"):
        run.convert(run.save(), merge=True)
    assert not codes(run.convert(run.save()), "warning")


@pytest.mark.parametrize("labelled", [FP8, torch.float32])
def test_an_adapter_over_fp8_frozen_weights_converts_and_merges(start, labelled):
    run = start()
    stored, state = quantise(run, BLOCKS), run.state(STYLES[1])
    for key in list(state):
        name = key.removeprefix("base_model.model.").replace(".base_layer", "")
        if f"{name}_scale_inv" in stored:
            state |= {key: stored[name].to(labelled), f"{key}_scale_inv": stored[f"{name}_scale_inv"]}
    checkpoint = run.save(state=state)
    run.assert_merged(run.convert(checkpoint, merge=True, strict=True))
    torch.testing.assert_close(tensors_on_disk(Path(run.convert(checkpoint, strict=True).output)), run.state())


def test_frozen_weights_that_were_dequantised_for_training_are_recognised_as_the_base_s(start):
    run = start(Scenario(build=lambda: models.llama().bfloat16()))
    quantise(run, BLOCKS)
    assert not codes(run.convert(run.save("with-base")), "warning")


def test_a_whole_model_of_codes_without_their_scales_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    edit_json(bench.base / "config.json", quantization_config=BLOCKS)
    with pytest.raises(ConversionError, match="8-bit codes"):
        bench.convert(bench.train().to(FP8))
