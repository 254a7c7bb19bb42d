"""diffusers' models, alone and as parts of a pipeline, whole and with LoRA."""

import importlib.util
import json

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from fsdp_convert.libraries.diffusers.inputs import EXAMPLE_INPUTS
from fsdp_convert.skeleton import classes as catalog
from tests.checks.outputs import edit_json
from tests.libraries.training import moved, run_usage, statuses, train_on_ranks
from tests.skeleton.bench import STACK, TOKENS
from tests.training.assertions import assert_same_tensors
from tests.training.ranks import run_on_ranks
from tests.training.synthetic import write_dcp, write_trainer_checkpoint

diffusers = pytest.importorskip("diffusers")
EMAModel = pytest.importorskip("diffusers.training_utils").EMAModel
LAYERS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "up_block_types": ("UpBlock2D",) * 2}
    return diffusers.UNet2DConditionModel(**LAYERS | blocks, cross_attention_dim=16, attention_head_dim=2).eval()


def denoise(model):
    noise = torch.Generator().manual_seed(1)
    sample = torch.randn(1, model.config.in_channels, 8, 8, generator=noise)
    return model(sample, 3, torch.randn(1, 4, 16, generator=noise)).sample


def assert_denoises_alike(found, live):
    with torch.no_grad():
        torch.testing.assert_close(denoise(found.eval()), denoise(live), rtol=1e-4, atol=1e-4)


def with_lora(model):
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_out.0", "conv1"]))
    return moved(model, 0.1)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(**LAYERS | blocks),
        text_encoder=tf.CLIPTextModel(tf.CLIPTextConfig(**TOKENS | STACK)),
        tokenizer=tf.CLIPTokenizer(),
        unet=unet(),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


@pytest.fixture
def convert(tmp_path):
    def call(live, base, **options):
        write_trainer_checkpoint(live.state_dict(), tmp_path / "run/checkpoint-1")
        return fsdp_convert.convert(tmp_path / "run", base=base, output=tmp_path / "out", device="cpu", **options)

    return call


def _train(folder):
    return train_on_ranks(unet(), denoise, folder, torch.distributed.fsdp.fully_shard)


@pytest.mark.slow
def test_a_part_that_real_ranks_trained_goes_back_into_its_pipeline(pipeline, tmp_path):
    state, expected = run_on_ranks(2, _train, tmp_path / "run/checkpoint-2")[0]
    report = fsdp_convert.convert(tmp_path / "run", base=pipeline, output=tmp_path / "out", strict=True, verify="full")
    assert statuses(report)["forward"] == statuses(report)["logits"] == "passed"
    loaded = run_usage(report, diffusers=diffusers)["pipeline"].unet
    assert_same_tensors(loaded.state_dict(), state)
    torch.testing.assert_close(denoise(loaded), expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("part", ["vae", "text_encoder"])
def test_the_part_is_found_by_its_tensors(pipeline, convert, part):
    live = moved(getattr(diffusers.DiffusionPipeline.from_pretrained(pipeline), part))
    report = convert(live, pipeline)
    assert statuses(report)["forward"] == "passed"
    assert_same_tensors(run_usage(report, diffusers=diffusers)["model"].state_dict(), live.state_dict())


def test_parts_that_fit_alike_are_told_apart_by_their_weights_or_by_the_flag(convert, tmp_path):
    base, second = tmp_path / "base", moved(unet(), 1.0)
    unet().save_pretrained(base / "unet")
    second.save_pretrained(base / "unet_2")
    (base / "model_index.json").write_text(json.dumps({"unet": [], "unet_2": []}))
    assert "unet_2=model" in convert(moved(second), base).usage[-1]
    second.save_pretrained(base / "unet")
    second.save_pretrained(base / "unet_2")
    with pytest.raises(fsdp_convert.ModelError, match=r"unet, unet_2.*--subfolder"):
        convert(moved(second), base, overwrite=True)
    assert "unet=model" in convert(second, base, overwrite=True, subfolder="unet").usage[-1]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("is_pipeline", [True, False])
def test_lora_loads_with_its_alpha(pipeline, convert, tmp_path, is_pipeline):
    live, base = with_lora(unet()), pipeline if is_pipeline else pipeline / "unet"
    report = convert(live, base, lora_alpha=6, strict=True)
    variables = run_usage(report, diffusers=diffusers)
    assert_denoises_alike(variables["pipeline"].unet if is_pipeline else variables["model"], live)
    assert statuses(fsdp_convert.verify(tmp_path / "out", against=tmp_path / "run", base=base))["logits"] == "passed"
    with pytest.raises(fsdp_convert.VerificationError, match="lora_alpha"):
        fsdp_convert.verify(tmp_path / "out", against=tmp_path / "run", base=base, lora_alpha=2)


def test_lora_merges_into_linear_and_convolutional_layers(pipeline, convert, tmp_path):
    live = with_lora(unet())
    convert(live, pipeline, lora_alpha=6, merge=True)
    assert_denoises_alike(type(live).from_pretrained(tmp_path / "out"), live)


def test_a_moving_average_that_is_saved_as_a_list_can_be_selected(pipeline, tmp_path):
    live, smooth = moved(unet()), moved(unet(), 0.01)
    average = EMAModel(smooth.parameters())
    write_dcp({"model": live.state_dict(), "ema": average.state_dict()}, tmp_path / "run/checkpoint-1")
    for select, wanted in ((None, live), ("ema", smooth)):
        output = tmp_path / f"out-{select}"
        fsdp_convert.convert(tmp_path / "run", base=pipeline, output=output, select=select, verify="tensors")
        assert_same_tensors(type(live).from_pretrained(output).state_dict(), wanted.state_dict())


def test_ema_selects_the_folder_that_a_save_hook_wrote(pipeline, convert, tmp_path):
    live, smooth = moved(unet()), moved(unet(), 0.01)
    average = EMAModel(smooth.parameters(), model_cls=type(live), model_config=live.config)
    average.save_pretrained(tmp_path / "run/checkpoint-1/unet_ema")
    convert(live, pipeline, select="ema")
    assert_same_tensors(type(live).from_pretrained(tmp_path / "out").state_dict(), smooth.state_dict())


def test_added_input_channels_correct_the_config(pipeline, convert, tmp_path):
    live = unet()
    live.conv_in = torch.nn.Conv2d(8, 8, 3, padding=1)
    live.register_to_config(in_channels=8)
    assert "config-corrected" in [note.code for note in convert(moved(live), pipeline).notes]
    assert_denoises_alike(type(live).from_pretrained(tmp_path / "out"), live)


def test_without_diffusers_the_error_says_to_install_it(pipeline, convert, monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: name != "diffusers" and importlib.util.find_spec(name))
    with pytest.raises(fsdp_convert.ModelError, match="pip install diffusers"):
        convert(unet(), pipeline)


def test_lora_on_a_second_transformer_loads_into_that_one(convert, tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    first, live = (diffusers.WanTransformer3DModel(**sizes) for _ in range(2))
    absent = {"tokenizer": None, "text_encoder": None, "vae": None}
    parts = {"transformer": first, "transformer_2": live, "scheduler": diffusers.UniPCMultistepScheduler()}
    diffusers.WanPipeline(**absent, **parts).save_pretrained(tmp_path / "base")
    report = convert(with_lora(live), tmp_path / "base", lora_alpha=6)
    assert "transformer_2.load_lora_adapter" in report.usage[-1]
    loaded = diffusers.WanPipeline.from_pretrained(tmp_path / "base", **absent)
    loaded.load_lora_weights(tmp_path / "out", load_into_transformer_2=True, adapter_name="default")
    assert_same_tensors(loaded.transformer_2.state_dict(), live.state_dict())


def test_lora_on_a_part_that_load_lora_weights_skips_is_loaded_by_the_printed_lines(pipeline, convert):
    live = with_lora(diffusers.AutoencoderKL.from_pretrained(pipeline / "vae"))
    loaded = run_usage(convert(live, pipeline, lora_alpha=6), diffusers=diffusers)["pipeline"].vae
    assert_same_tensors(*(dict(enumerate(model.state_dict().values())) for model in (loaded, live)))


ONE_LAYER = {"in_channels": 4, "num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
TEXTS = {"joint_attention_dim": 24, "pooled_projection_dim": 12}
CAPTIONS = ONE_LAYER | {"cross_attention_dim": 16, "caption_channels": 24}
ROPE = {"joint_attention_dim": 24, "axes_dims_rope": (2, 2, 4)}
TEXT_UNET = LAYERS | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 24}
SDXL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 32}
CODER = LAYERS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
TINY = {
    "AutoencoderKL": CODER,
    "AutoencoderKLFlux2": CODER,
    "VQModel": CODER,
    "UNet2DModel": LAYERS | {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2},
    "UNet2DConditionModel": TEXT_UNET | SDXL | {"up_block_types": ("UpBlock2D",) * 2},
    "ControlNetModel": TEXT_UNET | {"conditioning_embedding_out_channels": (4, 8)},
    "DiTTransformer2DModel": ONE_LAYER,
    "PixArtTransformer2DModel": CAPTIONS | {"sample_size": 8},
    "SanaTransformer2DModel": ONE_LAYER
    | {
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 8,
        "cross_attention_dim": 16,
        "caption_channels": 24,
    },
    "SD3Transformer2DModel": ONE_LAYER | TEXTS | {"caption_projection_dim": 16},
    "FluxTransformer2DModel": ONE_LAYER | TEXTS | ROPE | {"num_single_layers": 1, "guidance_embeds": True},
    "Flux2Transformer2DModel": ONE_LAYER | ROPE | {"num_single_layers": 1},
    "ChromaTransformer2DModel": ONE_LAYER | ROPE | {"num_single_layers": 1, "approximator_hidden_dim": 16},
    "QwenImageTransformer2DModel": ONE_LAYER | ROPE,
    "ZImageTransformer2DModel": {"dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    | {"cap_feat_dim": 24, "axes_dims": (2, 2, 4)},
    "WanTransformer3DModel": ONE_LAYER | {"text_dim": 24, "ffn_dim": 16, "attention_head_dim": 12},
    "LTXVideoTransformer3DModel": CAPTIONS,
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", EXAMPLE_INPUTS)
def test_each_class_runs_on_its_example_inputs(convert, tmp_path, name):
    (base := getattr(diffusers, name)(**TINY[name])).save_pretrained(tmp_path / "base")
    assert statuses(convert(moved(base, 0.002), tmp_path / "base"))["forward"] == "passed"


@pytest.mark.parametrize(
    "build",
    [
        lambda: diffusers.ControlNetXSAdapter.from_unet(unet(), size_ratio=0.5),
        lambda: diffusers.UNet2DModel(**TINY["UNet2DModel"], num_class_embeds=3),
    ],
    ids=["another class", "another conditioning"],
)
def test_a_model_without_example_inputs_passes_strict_and_claims_no_forward_pass(convert, tmp_path, build):
    (base := build()).save_pretrained(tmp_path / "base")
    assert statuses(convert(moved(base, 0.002), tmp_path / "base", strict=True))["forward"] == "not applicable"
    assert_same_tensors(type(base).from_pretrained(tmp_path / "out").state_dict(), base.state_dict())


def test_a_config_with_an_argument_called_model_type_is_still_diffusers(convert, tmp_path):
    (base := unet()).save_pretrained(tmp_path / "base")
    edit_json(tmp_path / "base/config.json", model_type="autoencoder_v2")
    assert convert(moved(base, 0.002), tmp_path / "base").model_class == "UNet2DConditionModel"
