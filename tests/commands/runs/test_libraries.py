"""The verbs over whole runs, on models that are not transformers' own."""

import pytest
import torch
import transformers as tf

import fsdp_convert
from tests.libraries.training import moved
from tests.skeleton.bench import Bench, bert
from tests.training.synthetic import write_trainer_checkpoint


def unet(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    model = diffusers.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    model.save_pretrained(tmp_path / "start")
    return model, diffusers.UNet2DModel.from_pretrained


def encoder(tmp_path):
    """Its two Dense modules give their tensors the same names."""
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    inner = modules.Transformer(str(Bench(tmp_path).publish(bert(tf.BertModel)).base))
    chain = [inner, modules.Pooling(16, "cls"), modules.Dense(16, 6), modules.Dense(6, 4)]
    model = library.SentenceTransformer(modules=chain, device="cpu")
    model.save(str(tmp_path / "start"), create_model_card=False)
    return model, lambda folder: library.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("make", [unet, encoder])
def test_steps_are_averaged_compared_and_verified(make, tmp_path):
    (model, load), states, run, base = make(tmp_path), [], tmp_path / "run", tmp_path / "start"
    for step in (1, 2):
        states.append({name: value.clone() for name, value in moved(model).state_dict().items()})
        write_trainer_checkpoint(states[-1], run / f"checkpoint-{step}", step + 1)
    fsdp_convert.average(run, step="all", base=base, output=tmp_path / "mean")
    wanted = {name: (value + states[1][name]) / 2 for name, value in states[0].items()}
    torch.testing.assert_close(load(tmp_path / "mean").state_dict(), wanted, rtol=0, atol=0)

    assert sum(row.max_abs > 0 for row in fsdp_convert.diff(run, run, step=[1, 2], base=base).tensors) == len(wanted)
    fsdp_convert.convert_steps(run, step="all", base=base, output=tmp_path / "out", verify="tensors")
    assert fsdp_convert.diff(run, tmp_path / "out/hf-checkpoint-2", base=base).identical
    report = fsdp_convert.verify(tmp_path / "out", against=run, base=base)
    assert (report.keep, len(report.safe_to_delete)) == ([], 2)
