"""--quantize: the base's own form, and block FP8 from any model. Outputs are decoded here, or by transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file

import fsdp_convert
from fsdp_convert import ConversionError, UsageError, VerificationError
from tests.distributed.launcher import command, files_of
from tests.lora.runs import ALPHA, Run, Scenario, lora, written_config
from tests.lora.test_quantised import BLOCKS, COMPRESSED, FORMS, FP8, LAYER, gpt_oss, in_mxfp4, quantise
from tests.skeleton.bench import Bench, edit_json, gpt2
from tests.training import models
from tests.training.assertions import codes, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint
from tests.training.versions import needs

pytestmark = needs("transformers", "5.0", "earlier versions cannot dequantise FP8")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 2, "num_hidden_layers": 1}


def _forms(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def _changed(before, after):
    def as_bytes(tensor):
        return tensor.flatten().view(torch.uint8)

    return {name for name in before if not torch.equal(as_bytes(before[name]), as_bytes(after[name]))}


def _decoded(tensors, name, block=(8, 8), scale="weight_scale_inv", **_):
    weight, scales = tensors[name].float(), tensors[name.replace("weight", scale)]
    block = [length or size for length, size in zip(block, weight.shape)]
    factors = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    spread = torch.kron(factors.view(-(-len(weight) // block[0]), -1), torch.ones(block))
    return weight * spread[: weight.shape[0], : weight.shape[1]]


def _kept(before, exact, written):
    """The share of the update that was written."""
    update, found = (torch.cat([(side[n] - before[n]).flatten() for n in exact]) for side in (exact, written))
    return float(found @ update / (update @ update))


def _small_lora(folder, declaration=BLOCKS, size=0.01, **form):
    """A run whose update is a small part of a step, the base's tensors, and the exactly merged weights."""
    run = Run(
        Scenario(
            lora(target_modules=["q_proj", "up_proj"]), build=lambda: models.llama(**WIDE | {"intermediate_size": 37})
        ),
        folder,
    )
    stored, exact = quantise(run, declaration, **form), {}
    for name, layer in run.model.base_model.model.named_modules():
        if hasattr(layer, "lora_B"):
            layer.lora_B["default"].weight.data *= size * layer.weight.std() / layer.get_delta_weight("default").std()
            exact[f"{name}.weight"] = (layer.weight + layer.get_delta_weight("default")).detach()
    return run, stored, exact


def _dequantised(kind, folder, config=None):
    config = config or tf.FineGrainedFP8Config(dequantize=True)
    model, loading = kind.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config, output_loading_info=True
    )
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    return {name: tensor.float() for name, tensor in model.state_dict().items()}


def _assert_close(found, live, error=0.04):
    for name, tensor in live.state_dict().items():
        assert (found[name] - tensor).norm() < error * tensor.norm(), name


@pytest.mark.parametrize(("declaration", "form"), FORMS)
def test_a_merge_goes_back_into_each_form_of_fp8_with_its_update(tmp_path, declaration, form):
    run, stored, exact = _small_lora(tmp_path, declaration, **form)
    report = run.convert(run.save(), merge=True, quantize="base", strict=True)
    out = tensors_on_disk(Path(report.output))
    assert _forms(out) == _forms(stored)
    assert written_config(report, "config.json") == json.loads((run.base / "config.json").read_text())
    assert {name.rpartition(".")[0] + ".weight" for name in _changed(stored, out)} == exact.keys()
    assert not any("input_scale" in name for name in _changed(stored, out))
    before, after = ({name: _decoded(side, name, **form) for name in exact} for side in (stored, out))
    assert 0.9 < _kept(before, exact, after) < 1.1
    assert not {"dequantised", "quantization-config-dropped"} & codes(report)


def test_rounding_to_nearest_loses_that_update_and_both_verify(tmp_path):
    run, stored, exact = _small_lora(tmp_path)
    checkpoint = run.save()
    for rounding in ("stochastic", "nearest"):
        report = run.convert(checkpoint, merge=True, quantize="base", rounding=rounding, verify="full")
        fsdp_convert.verify(report.output, against=checkpoint, base=run.base)
    out = tensors_on_disk(Path(report.output))
    before, after = ({name: _decoded(side, name) for name in exact} for side in (stored, out))
    assert _kept(before, exact, after) < 0.5


@pytest.mark.parametrize(("form", "rounding"), [("base", "stochastic"), ("fp8", "nearest")])
def test_the_rounding_that_is_reported_is_that_of_the_written_tensors(tmp_path, form, rounding):
    """The first adapts only a layer that the base leaves plain, as LoRA on gpt-oss's attention does."""
    targets = ["lm_head" if form == "base" else "q_proj"]
    run = Run(Scenario(lora(target_modules=targets), lambda: models.llama(num_key_value_heads=2).bfloat16()), tmp_path)
    quantise(run, BLOCKS)
    assert run.convert(run.save(), merge=True, quantize=form).rounding == rounding


def test_a_merge_with_another_alpha_does_not_verify_although_it_is_within_a_step(tmp_path):
    run, _, _ = _small_lora(tmp_path)
    report = run.convert(checkpoint := run.save(), merge=True, quantize="base")
    with pytest.raises(VerificationError, match="q_proj"):
        fsdp_convert.verify(report.output, against=checkpoint, base=run.base, lora_alpha=2 * ALPHA)


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_a_full_fine_tune_changes_only_what_was_trained_and_the_scale_that_it_outgrew(tmp_path, scale_fmt):
    run = Run(Scenario(build=lambda: models.llama().bfloat16()), tmp_path)
    stored = quantise(run, BLOCKS | {"scale_fmt": scale_fmt})
    mtp = {f"model.layers.2.eh_proj.{end}": stored[f"{LAYER}.{end}"].clone() for end in ("weight", "weight_scale_inv")}
    save_file(stored := stored | mtp, run.base / "model.safetensors", {"format": "pt"})
    state = {name: tensor.bfloat16().float() for name, tensor in run.model.unload().state_dict().items()}
    state[f"{LAYER}.weight"][9, 3] = 100
    checkpoint = write_trainer_checkpoint(state, tmp_path / "full")
    report = fsdp_convert.convert(checkpoint, base=run.base, output=tmp_path / "out", quantize="base", verify="full")
    out, scales = tensors_on_disk(Path(report.output)), f"{LAYER}.weight_scale_inv"
    assert _forms(out) == _forms(stored)
    assert _changed(stored, out) == {f"{LAYER}.weight", scales}
    assert (out[scales] != stored[scales]).nonzero().tolist() == [[1, 0]]
    assert float(out[scales][1, 0]) == pytest.approx(0.25 if scale_fmt == "ue8m0" else 100 / 448)


def test_a_scheme_that_a_file_of_its_own_declares_keeps_that_file(tmp_path):
    run, _, _ = _small_lora(tmp_path, None, block=(0, 0), scale="weight_scale")
    (run.base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    report = run.convert(run.save(), merge=True, quantize="base")
    assert Path(report.output, "hf_quant_config.json").read_bytes() == (run.base / "hf_quant_config.json").read_bytes()
    assert "activation-scales-kept" in codes(report)


def test_mxfp4_experts_keep_a_small_update(tmp_path):
    run = Run(Scenario(lora(target_modules=["q_proj"]), build=gpt_oss), tmp_path)
    stored, config = in_mxfp4(run), tf.Mxfp4Config(dequantize=True)
    before = _dequantised(run.model_class, run.base, config)
    exact = {name: t + 0.02 * torch.randn_like(t) for name, t in before.items() if name.endswith("gate_up_proj")}
    checkpoint = write_trainer_checkpoint(before | exact, tmp_path / "full")
    fsdp_convert.convert(checkpoint, base=run.base, output=tmp_path / "out", quantize="base", verify="full")
    out = tensors_on_disk(tmp_path / "out")
    assert _forms(out) == _forms(stored)
    assert all("gate_up_proj_" in name for name in _changed(stored, out))
    assert 0.8 < _kept(before, exact, _dequantised(run.model_class, tmp_path / "out", config)) < 1.1


def test_mxfp4_as_compressed_tensors_packs_it_keeps_a_small_update(tmp_path):
    def decoded(tensors):
        sizes, packed = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), tensors[f"{LAYER}.weight_packed"].long()
        values = torch.cat([sizes, -sizes])[torch.stack([packed % 16, packed // 16], -1)].view(128, -1, 32)
        return {LAYER: (values * (tensors[f"{LAYER}.weight_scale"][..., None] - 127.0).exp2()).flatten(1)}

    bench = Bench(tmp_path).publish(live := models.llama(**WIDE))
    stored = {name: tensor for name, tensor in tensors_on_disk(bench.base).items() if LAYER not in name}
    stored[f"{LAYER}.weight_packed"] = torch.randint(256, (128, 64), dtype=torch.uint8)
    stored[f"{LAYER}.weight_scale"] = torch.randint(120, 124, (128, 4), dtype=torch.uint8)
    save_file(stored, bench.base / "model.safetensors", {"format": "pt"})
    edit_json(bench.base / "config.json", quantization_config=COMPRESSED | {"format": "mxfp4-pack-quantized"})
    exact = {LAYER: decoded(stored)[LAYER] + 0.002 * torch.randn(128, 128)}
    live.get_parameter(f"{LAYER}.weight").data = exact[LAYER]
    bench.convert(live, quantize="base", verify="full")
    out = tensors_on_disk(bench.output)
    assert _forms(out) == _forms(stored)
    assert 0.8 < _kept(decoded(stored), exact, decoded(out)) < 1.1


@pytest.mark.parametrize(
    ("declaration", "options", "named"),
    [
        ({"quant_method": "gptq"}, {}, "gptq"),
        ({"quant_algo": "W4A8_AWQ"}, {}, "awq"),
        (None, {}, "--quantize fp8"),
        (BLOCKS, {"model_class": "LlamaForSequenceClassification"}, "score.weight"),
    ],
)
def test_a_form_that_cannot_be_written_is_refused_by_name(tmp_path, declaration, options, named):
    run = Run(Scenario(), tmp_path)
    state = run.untrained().state_dict()
    if declaration:
        quantise(run, declaration)
    if options:
        state["score.weight"] = state.pop("lm_head.weight")[:2]
    checkpoint = write_trainer_checkpoint(state, tmp_path / "full")
    with pytest.raises(ConversionError, match=named):
        fsdp_convert.convert(checkpoint, base=run.base, output=tmp_path / "out", quantize="base", **options)


@pytest.mark.parametrize("options", [{}, {"peft": True}, {"raw": True}, {"merge": True, "dtype": "float32"}])
def test_an_adapter_raw_tensors_and_another_dtype_are_refused(tmp_path, options):
    run, _, _ = _small_lora(tmp_path)
    with pytest.raises(UsageError if options else ConversionError, match="--quantize"):
        run.convert(run.save(), quantize="base", **options)


def _moe():
    sizes = WIDE | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_attention_heads": 2}
    config = tf.Qwen2MoeConfig(**sizes, vocab_size=128, num_experts=2, num_experts_per_tok=1)
    return models.randomized(tf.Qwen2MoeForCausalLM(config))


def _llava():
    vision = tf.CLIPVisionConfig(**WIDE, num_attention_heads=2, image_size=8, patch_size=4)
    text = tf.LlamaConfig(**WIDE, num_attention_heads=2, vocab_size=128)
    config = tf.LlavaConfig(text_config=text, vision_config=vision, vision_feature_layer=-1, image_token_index=127)
    return models.randomized(tf.LlavaForConditionalGeneration(config))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("build", "is_coded", "side"),
    [
        (_moe, lambda name: name.endswith("_proj.weight"), 128),
        (_llava, lambda name: name.endswith("_proj.weight") and "vision" not in name, 128),
        (lambda: models.llama(**WIDE | {"intermediate_size": 192}), lambda name: "self_attn" in name, 128),
        (lambda: models.llama(**WIDE | {"num_key_value_heads": 1}), lambda name: ".mlp." in name, 128),
        (lambda: models.tied_llama(hidden_size=192, intermediate_size=64), lambda name: ".mlp." in name, 64),
    ],
)
def test_fp8_covers_the_layers_that_loaders_read_rightly(tmp_path, build, is_coded, side):
    from transformers.quantizers.quantizers_utils import should_convert_module

    bench = Bench(tmp_path).publish(build(), torch.bfloat16)
    live = bench.train()
    report = bench.convert(live, quantize="fp8", verify="full", strict=True)
    out, config = tensors_on_disk(bench.output), bench.written()["quantization_config"]
    assert {name for name, tensor in out.items() if tensor.dtype == FP8} == {
        *filter(is_coded, tensors_on_disk(bench.base))
    }
    assert config["weight_block_size"] == [side, side]
    assert (side != 128) == ("small-fp8-blocks" in codes(report))
    found = _dequantised(type(live), bench.output)
    _assert_close(found, live)
    for name, module in live.named_modules():
        if type(module) is torch.nn.Linear:
            is_plain = torch.equal(found[f"{name}.weight"], module.weight.bfloat16().float())
            assert should_convert_module(name, config["modules_to_not_convert"]) != is_plain, name


def test_fp8_is_the_usual_formula_bit_for_bit_in_any_number_of_bands(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**WIDE | {"intermediate_size": 33 * 128}), torch.bfloat16)
    live, name = bench.train(), "model.layers.0.mlp.up_proj.weight"
    live.get_parameter(name).data[:128] = 0
    bench.convert(live, quantize="fp8")
    out, blocks = tensors_on_disk(bench.output), live.get_parameter(name).data[128:].view(-1, 128, 128)
    scales = blocks.abs().amax((1, 2), keepdim=True) / 448
    assert torch.equal(out[f"{name}_scale_inv"][1:], scales[:, 0])
    assert torch.equal(out[name][128:].float(), (blocks / scales).to(FP8).float().view(-1, 128))
    assert not out[name][:128].float().any()


def test_experts_that_the_base_stacks_are_written_one_by_one(tmp_path):
    bench = Bench(tmp_path).publish(_moe(), save_original_format=False)
    bench.convert(live := bench.train(), quantize="fp8", verify="full")
    assert tensors_on_disk(bench.output)["model.layers.0.mlp.experts.1.up_proj.weight"].dtype == FP8
    _assert_close(_dequantised(type(live), bench.output), live)


def test_fp8_over_a_base_of_that_form_keeps_a_small_update(tmp_path):
    form = {"block": (128, 128)}
    run, stored, exact = _small_lora(tmp_path, BLOCKS | {"weight_block_size": [128, 128]}, **form)
    out = tensors_on_disk(Path(run.convert(run.save(), merge=True, quantize="fp8").output))
    exact = {name: tensor for name, tensor in exact.items() if out[name].dtype == FP8}
    before, after = ({name: _decoded(side, name, **form) for name in exact} for side in (stored, out))
    assert 0.9 < _kept(before, exact, after) < 1.1


def test_fp8_leaves_mtp_layers_plain_and_lists_them(tmp_path):
    bench, name = Bench(tmp_path).publish(models.llama(**WIDE), torch.bfloat16), "model.layers.1.eh_proj"
    live, mtp = bench.train(), {f"{name}.weight": torch.randn(128, 256).bfloat16()}
    save_file(tensors_on_disk(bench.base) | mtp, bench.base / "model.safetensors", {"format": "pt"})
    bench.convert(live, quantize="fp8", verify="full")
    assert not _changed(mtp, tensors_on_disk(bench.output))
    assert name in bench.written()["quantization_config"]["modules_to_not_convert"]


@pytest.mark.parametrize(("update", "is_stated"), [(1e-6, False), (1e-2, True)])
def test_a_share_that_drowns_in_a_first_quantisation_is_not_stated(cli, tmp_path, update, is_stated):
    bench = Bench(tmp_path).publish(live := models.llama(**WIDE))
    state = {name: tensor + update * torch.randn_like(tensor) for name, tensor in live.state_dict().items()}
    checkpoint = write_trainer_checkpoint(state, tmp_path / "full")
    said = cli.inline(checkpoint, "--base", bench.base, "--quantize", "fp8", "-o", "out").succeeded().stdout
    assert ("%" in said) == is_stated


def test_fp8_takes_an_embedding_model_with_its_pooling(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**WIDE).model)
    modules = [
        {"name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    (bench.base / "modules.json").write_text(json.dumps(modules))
    (bench.base / "1_Pooling").mkdir()
    (bench.base / "1_Pooling/config.json").write_text("{}")
    bench.convert(live := bench.train(), quantize="fp8")
    _assert_close(_dequantised(type(live), bench.output), live)
    assert (bench.output / "1_Pooling/config.json").is_file()


def test_a_model_without_linear_layers_is_refused(tmp_path):
    bench = Bench(tmp_path).publish(gpt2())
    with pytest.raises(ConversionError, match="GPT2LMHeadModel"):
        bench.convert(bench.train(), quantize="fp8")


def test_a_diverged_weight_is_named(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**WIDE))
    live = bench.train()
    live.get_parameter(f"{LAYER}.weight").data[3, 3] = torch.inf
    with pytest.raises(VerificationError, match=LAYER):
        bench.convert(live, quantize="fp8")
    assert not bench.output.exists()


def test_verify_finds_one_wrong_code_and_one_wrong_scale(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**WIDE))
    bench.convert(bench.train(), quantize="fp8")
    (bench.output / "conversion.json").unlink()
    fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base)
    sound = tensors_on_disk(bench.output)
    for name in (f"{LAYER}.weight", f"{LAYER}.weight_scale_inv"):
        wrong = sound[name].float().clone()
        wrong[0, 0] *= 0.7
        save_file(sound | {name: wrong.to(sound[name].dtype)}, bench.output / "model.safetensors", {"format": "pt"})
        with pytest.raises(VerificationError, match=LAYER):
            fsdp_convert.verify(bench.output, against=bench.checkpoint, base=bench.base)


def test_an_average_is_quantised_once(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(**WIDE))
    live = bench.train()
    for step, factor in ((1, 0.9), (2, 1.1)):
        state = {name: factor * tensor for name, tensor in live.state_dict().items()}
        write_trainer_checkpoint(state, tmp_path / f"run/checkpoint-{step}")
    fsdp_convert.average(tmp_path / "run", last=2, base=bench.base, output=bench.output, quantize="fp8")
    _assert_close(_dequantised(type(live), bench.output), live)
    fsdp_convert.verify(bench.output, against=tmp_path / "run", base=bench.base)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["base", "fp8"])
def test_ranks_write_the_bytes_of_one_process(cli, tmp_path, form):
    run, _, _ = _small_lora(tmp_path, block=(0, 0))
    words = [run.save(), "--base", run.base, "--merge", "--lora-alpha", ALPHA, "--quantize", form, "--verify", "full"]
    words += ["--max-shard-size", "20KB"]
    cli(*words, "-o", "alone").succeeded()
    command([tmp_path] * 2, *words, "-o", "shared").succeeded()
    assert files_of(tmp_path / "shared") == files_of(tmp_path / "alone")
