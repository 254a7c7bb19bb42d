"""The live model's recorded output: what it catches, what it accepts, and that recording it changes nothing."""

import random
import re
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch.distributed.tensor import DTensor

import fsdp_convert
from fsdp_convert.errors import VerificationError
from fsdp_convert.libraries.witness import WITNESS_FILE, Witness
from tests.checks.outputs import passed
from tests.skeleton.bench import Bench, edit_json
from tests.training import loop, models
from tests.training.ranks import run_on_ranks
from tests.training.recipe import Recipe
from tests.training.recipes.trainer import with_trainer
from tests.training.starting import pretrained, with_lora


def _train(start=pretrained, **arguments):
    """Trainer gives every instance the callbacks in this list, and the recipe's own process may change it."""
    tf.trainer.DEFAULT_CALLBACKS.append(fsdp_convert.SaveConfigCallback(witness=True))
    return with_trainer(start, **arguments)


def _lora():
    return with_lora(pretrained())


FULL = Recipe("witness-full", partial(_train, save_steps=1), world_size=2)
MIXED = Recipe("witness-bf16", partial(_train, save_steps=1, bf16=True), world_size=2)
LORA = Recipe("witness-lora", partial(_train, _lora, bf16=True), "adapter", world_size=2)


def _convert(made, tmp_path, **options):
    return fsdp_convert.convert(made.checkpoint, base=made.base, output=tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [(FULL, {}), (FULL, {"dtype": "bfloat16"}), (MIXED, {}), (LORA, {}), (LORA, {"merge": True})],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_right_conversion_gives_the_live_models_output(case, tmp_path, recipe, options):
    made = case(recipe)
    recorded = Witness.from_bytes((made.checkpoint / WITNESS_FILE).read_bytes())
    assert recorded.epsilon == torch.finfo(torch.float32 if recipe is FULL else torch.bfloat16).eps
    assert "witness" in passed(_convert(made, tmp_path, strict=True, **options))


@pytest.mark.parametrize("merge", [False, True])
def test_a_wrong_alpha_is_refused(case, tmp_path, merge):
    made = case(LORA).copy(tmp_path)
    edit_json(made.checkpoint / "adapter_config.json", lora_alpha=2 * made.lora["lora_alpha"])
    with pytest.raises(VerificationError, match=f"{WITNESS_FILE}.*lora_alpha"):
        _convert(made, tmp_path, merge=merge)


@pytest.mark.parametrize("recipe", [FULL, MIXED], ids=lambda recipe: recipe.name)
def test_a_changed_rope_theta_is_refused(case, tmp_path, recipe):
    made = case(recipe).copy(tmp_path)
    rope = {"rope_type": "default", "rope_theta": 1e6}
    edit_json(made.checkpoint / "config.json", rope_theta=1e6, rope_parameters=rope)
    with pytest.raises(VerificationError, match=WITNESS_FILE):
        _convert(made, tmp_path)
    assert _convert(made, tmp_path, verify="tensors").status == "written"


@pytest.mark.parametrize("recipe", [FULL, MIXED], ids=lambda recipe: recipe.name)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_shard_from_the_step_before_is_refused(case, tmp_path, recipe, rank):
    made = case(recipe).copy(tmp_path)
    name = f"{made.shards.name}/__{rank}_0.distcp"
    shutil.copy2(made.folder / "checkpoint-1" / name, made.checkpoint / name)
    with pytest.raises(VerificationError, match=WITNESS_FILE):
        _convert(made, tmp_path, skip_check="shards")  # the comparison with the base would refuse it first
    assert not (tmp_path / "out").exists()


def test_a_damaged_witness_is_a_warning(case, tmp_path):
    made = case(FULL).copy(tmp_path)
    (made.checkpoint / WITNESS_FILE).write_bytes(b"cut short")
    assert ("warning", "witness-damaged") in [(note.kind, note.code) for note in _convert(made, tmp_path).notes]


def test_the_distance_of_a_rounded_output_is_that_of_its_files(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(num_hidden_layers=6))
    live = bench.train()
    fsdp_convert.save_config(live, bench.checkpoint, witness=True)
    detail = passed(bench.convert(live, dtype="bfloat16"))["witness"]
    inputs = Witness.from_bytes((bench.checkpoint / WITNESS_FILE).read_bytes()).example.inputs
    wanted, found = (model(**inputs).logits for model in (live, type(live).from_pretrained(bench.output).float()))
    written, exact = (float(figure) / 100 for figure in re.findall(r"([\d.]+)%", detail))
    assert written == pytest.approx(((found - wanted).norm() / wanted.norm()).item(), rel=0.4)
    assert exact == 0


@pytest.mark.parametrize("build", [models.mixtral, models.t5, models.deberta, models.llava])
def test_a_model_that_was_trained_wholly_in_bfloat16_is_accepted(tmp_path, build):
    bench = Bench(tmp_path).publish(build())
    live = bench.train().bfloat16()
    fsdp_convert.save_config(live, bench.checkpoint, witness=True)
    assert "witness" in passed(bench.convert(live))


def _restless(module, inputs, output):
    """What some layers do in every forward pass: count, and draw random numbers."""
    module.calls += 1
    module.seen += 1
    return output * (1 + 1e-3 * (torch.rand(()) + random.random() + module.calls + module.seen))


def _train_with_dropout(witness):
    torch.manual_seed(0)
    random.seed(0)
    model = models.llama(attention_dropout=0.3)
    model.model.norm.register_buffer("calls", torch.zeros(()))
    model.model.norm.seen = 0
    model.model.norm.register_forward_hook(_restless)
    loop.fsdp(model)
    optimizer, batch = loop.adamw(model), torch.arange(4, 20)[None]
    model.train()
    model.model.layers[0].eval()
    for step in range(3):
        fsdp_convert.save_config(model, f"{witness}-{step}", witness=witness)
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    return [value.to_local() if isinstance(value, DTensor) else value for value in model.state_dict().values()]


def _train_both_ways():
    return all(map(torch.equal, _train_with_dropout(False), _train_with_dropout(True)))


def test_training_is_bit_identical_with_and_without_a_witness(tmp_path):
    assert run_on_ranks(2, _train_both_ways, cwd=tmp_path) == [True, True]
    assert {file.parent.name for file in tmp_path.glob(f"*/{WITNESS_FILE}")} == {"True-0", "True-1", "True-2"}
