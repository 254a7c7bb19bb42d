"""A small update reaches the output, the report says how much of it, and `verify` tells rounding from a wrong merge."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers as tf

import fsdp_convert
from fsdp_convert.errors import OutputError, UsageError, VerificationError
from tests.checks.outputs import QUERY, edit_json, edit_weights
from tests.skeleton.bench import Bench
from tests.training import models
from tests.training.assertions import assert_same_tensors, codes, tensors_on_disk
from tests.training.synthetic import write_trainer_checkpoint

LORA = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
ON_EXPERTS = {"target_modules": [], "target_parameters": ["gate_up_proj"]}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1}


class SmallLora:
    """An adapter that moves each weight by a small part of a step. No weight is near zero, where steps are finer."""

    def __init__(self, folder, dtype=torch.bfloat16, config=None, build=models.llama):
        torch.manual_seed(0)
        model = build(**WIDE)
        for weight in model.parameters():
            weight.data = weight.data.sign() * (0.04 + 0.02 * torch.rand_like(weight))
        self.folder, self.base = folder, Bench(folder).publish(model, dtype).base
        self.start = tensors_on_disk(self.base)
        model = type(model).from_pretrained(self.base, dtype=torch.float32)
        config = config or peft.LoraConfig(**LORA)
        self.live = peft.get_peft_model(model, config).eval()
        for weight in self.live.parameters():
            if weight.requires_grad and not weight.any():
                weight.data.normal_(std=torch.finfo(dtype).eps / 60)
        self.checkpoint = write_trainer_checkpoint(peft.get_peft_model_state_dict(self.live), folder / "checkpoint-1")
        config.save_pretrained(self.checkpoint)
        copy.deepcopy(self.live).merge_and_unload().save_pretrained(folder / "exact")
        self.exact = tensors_on_disk(folder / "exact")

    def merge(self, output, **options):
        options = {"base": self.base, "merge": True, "verify": "tensors"} | options
        return fsdp_convert.convert(self.checkpoint, output=output, **options)

    def verify(self, output):
        return fsdp_convert.verify(output, against=self.checkpoint, base=self.base, strict=True)


def share_kept(start, exact, folder):
    written = tensors_on_disk(folder)
    update, found = (
        torch.cat([(side[name].double() - start[name].double()).flatten() for name in start])
        for side in (exact, written)
    )
    return float(found @ update / (update @ update))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return SmallLora(tmp_path_factory.mktemp("small-lora"))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.float16},
        pytest.param({"config": peft.LoraConfig(**LORA, use_dora=True)}, marks=pytest.mark.slow),
        pytest.param({"config": peft.LoHaConfig(r=4, alpha=400, target_modules=["up_proj"])}, marks=pytest.mark.slow),
        {"build": models.mixtral, "config": peft.LoraConfig(**LORA | ON_EXPERTS)},
    ],
    ids=["bfloat16", "float16", "DoRA", "merged by PEFT", "fused experts"],
)
def test_a_merge_keeps_an_update_under_one_step(tmp_path, settings):
    run, output = SmallLora(tmp_path, **settings), tmp_path / "out"
    report = run.merge(output, verify="full", strict=True)
    assert share_kept(run.start, run.exact, output) == pytest.approx(1, abs=0.08)
    assert report.fidelity.update_kept == pytest.approx(1, abs=0.1)
    assert report.rounding == json.loads((output / "conversion.json").read_text())["rounding"] == "stochastic"
    loaded = fsdp_convert.load_model(run.checkpoint, base=run.base, merge=True, device="cpu")
    assert_same_tensors(loaded.state_dict(), type(loaded).from_pretrained(output).state_dict())


def test_the_bytes_do_not_depend_on_threads_or_shards(run, tmp_path):
    run.merge(tmp_path / "first")
    run.merge(tmp_path / "second", threads=1, max_shard_size="100kB")
    assert_same_tensors(tensors_on_disk(tmp_path / "second"), tensors_on_disk(tmp_path / "first"))


def test_an_average_of_merges_keeps_the_update(run, tmp_path):
    steps = [shutil.copytree(run.checkpoint, tmp_path / f"checkpoint-{step}") for step in (1, 2)]
    report = fsdp_convert.average(steps, base=run.base, merge=True, output=tmp_path / "out", verify="full")
    assert share_kept(run.start, run.exact, tmp_path / "out") == pytest.approx(1, abs=0.08)
    assert report.fidelity.update_kept == pytest.approx(1, abs=0.1)


def test_nearest_gives_pefts_values_and_says_what_they_lose(run, tmp_path):
    report = run.merge(tmp_path / "out", rounding="nearest", lora_alpha=12)
    assert_same_tensors(tensors_on_disk(tmp_path / "out"), {name: t.bfloat16() for name, t in run.exact.items()})
    assert report.rounding == "nearest"
    assert report.fidelity.update_kept == pytest.approx(share_kept(run.start, run.exact, tmp_path / "out"), abs=0.05)
    assert any("--rounding" in loss for loss in run.verify(tmp_path / "out").only_in_checkpoint)


def test_skip_existing_keeps_a_merge_from_before_stochastic_rounding(run, tmp_path):
    run.merge(output := tmp_path / "out", rounding="nearest")
    with pytest.raises(OutputError, match="--rounding"):
        run.merge(output, skip_existing=True)
    edit_json(output / "conversion.json", rounding=None, identity=None, options={"merge": True})
    report = run.merge(output, skip_existing=True, strict=True)
    assert (report.status, report.rounding) == ("skipped", "nearest") and "kept-nearest" in codes(report)
    report = run.merge(output, skip_existing=True, overwrite=True)
    assert (report.status, report.rounding) == ("written", "stochastic")


@pytest.mark.parametrize("scale", [1, 0, 0.8, 1.25])
def test_another_tools_stochastic_merge_passes_only_with_the_trained_alpha(run, tmp_path, scale):
    def merge(tensors):
        for name, start in run.start.items():
            bits = torch.lerp(start.float(), run.exact[name], scale).view(torch.int32)
            tensors[name] = ((bits + torch.randint_like(bits, 1 << 16)) >> 16).short().view(torch.bfloat16)

    edit_weights(folder := shutil.copytree(run.base, tmp_path / "out"), merge)
    if scale == 1:
        assert not any("--rounding" in loss for loss in run.verify(folder).only_in_checkpoint)
    else:
        with pytest.raises(VerificationError, match="lora_alpha"):
            run.verify(folder)


@pytest.mark.parametrize(("rounding", "is_whole"), [("auto", False), ("stochastic", True)])
def test_master_weights_report_what_their_cast_keeps(run, tmp_path, rounding, is_whole):
    checkpoint, output = write_trainer_checkpoint(run.exact, tmp_path / "checkpoint-1"), tmp_path / "out"
    report = fsdp_convert.convert(checkpoint, base=run.base, output=output, rounding=rounding, verify="full")
    kept = share_kept(run.start, run.exact, output)
    assert (kept > 0.9) == is_whole and not codes(report, "warning")
    assert report.fidelity.update_kept == pytest.approx(kept, abs=2 * report.fidelity.margin)
    edit_weights(output, lambda tensors: tensors[QUERY].view(torch.int16)[0, 0].add_(2))
    with pytest.raises(VerificationError, match=QUERY):
        fsdp_convert.verify(output, against=checkpoint, base=run.base)


def test_without_a_bases_weights_the_update_is_unknown(run, tmp_path):
    base = shutil.copytree(run.base, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    checkpoint = write_trainer_checkpoint(run.exact, tmp_path / "checkpoint-1")
    report = fsdp_convert.convert(checkpoint, base=base, output=tmp_path / "out", verify="tensors")
    assert report.to_dict()["fidelity"] == {"update_kept": None, "margin": None, "kl": None, "top1": None}


def test_kl_and_top1_are_those_of_the_written_files_on_the_given_text(run, tmp_path):
    tokenizer, output = tf.AutoTokenizer.from_pretrained(run.base), tmp_path / "out"
    text = " ".join(sorted(set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens))) + "\r\n"
    (tmp_path / "private.txt").write_text(text * 5000, encoding="utf-8-sig")
    report = run.merge(output, verify="full", text=tmp_path / "private.txt", strict=True)
    ids = tokenizer(text * 50, return_tensors="pt").input_ids[
        :, : min(512, run.live.config.max_position_embeddings - 2)
    ]
    written = tf.AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
    with torch.no_grad():
        wanted, found = (model(ids).logits[0].double().log_softmax(-1) for model in (run.live, written))
    assert report.fidelity.kl == pytest.approx(float((wanted.exp() * (wanted - found)).sum(-1).mean()), rel=0.02)
    assert report.fidelity.top1 == pytest.approx(float((wanted.argmax(-1) == found.argmax(-1)).double().mean()))
    assert "private" not in (output / "conversion.json").read_text()


@pytest.mark.parametrize("data", [None, b" \n", b"\x89PNG\xff"], ids=["absent", "empty", "binary"])
def test_a_text_that_cannot_be_read_is_refused_before_writing(run, tmp_path, data):
    if data:
        (tmp_path / "sample.txt").write_bytes(data)
    with pytest.raises(UsageError, match=r"sample\.txt"):
        run.merge(tmp_path / "out", verify="forward", text=tmp_path / "sample.txt")
    assert not (tmp_path / "out").exists()
