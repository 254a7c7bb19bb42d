"""Rows that are out of order, the sound models that must not look so, and what the sample of the base costs."""

import fsspec
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

import fsdp_convert
from fsdp_convert.checks.sample import Addresses, Pair, values_at
from fsdp_convert.errors import CheckpointError
from fsdp_convert.storage.remote import RemoteStore
from fsdp_convert.tensors import views
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import InMemory
from tests.checks.outputs import passed
from tests.skeleton.bench import Bench, bert
from tests.training import models
from tests.training.assertions import codes
from tests.training.synthetic import write_trainer_checkpoint

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}


def noted(report):
    return codes(report) & {"unlike-base", "unrelated-to-base", "no-base-weights", "base-unreadable", "high-loss"}


def changed(state, part, change):
    return {name: change(value) if part in name else value for name, value in state.items()}


def _interleaved(state):
    return changed(state, "q_proj", lambda value: value.view(4, 2, 8, -1).transpose(1, 2).reshape(value.shape))


def _transposed(state):
    return changed(state, "o_proj", torch.t)


def _one_layer_reversed(state):
    return changed(state, "1.mlp.down_proj", lambda value: value.flip(0))


def _half_reversed(state):
    return changed(state, "up_proj", lambda value: torch.cat([value[:48], value[48:].flip(0)]))


def _names_mixed_up(state):
    return {
        name.replace("k_proj", "?").replace("v_proj", "k_proj").replace("?", "v_proj"): t for name, t in state.items()
    }


def _gate_and_up_exchanged(state):
    return changed(state, "gate_up_proj", lambda value: value.roll(value.shape[1] // 2, 1))


def _two_experts_exchanged(state):
    return changed(state, "experts", lambda value: value[[0, 2, 1, 3]])


@pytest.mark.parametrize(
    ("build", "spoil", "named"),
    [
        (models.llama, _interleaved, "q_proj"),
        (models.llama, _transposed, "o_proj"),
        (models.llama, _one_layer_reversed, "layers.1.mlp.down_proj"),
        (models.llama, _half_reversed, "up_proj"),
        (models.llama, _names_mixed_up, "k_proj"),
        (models.mixtral, _gate_and_up_exchanged, "experts.gate_up_proj"),
        (models.mixtral, _two_experts_exchanged, "experts.down_proj"),
    ],
)
def test_rows_found_elsewhere_are_refused_by_name_unless_the_check_is_skipped(tmp_path, build, spoil, named):
    bench = Bench(tmp_path).publish(build(**WIDE))
    state = spoil(bench.train().state_dict())
    with pytest.raises(CheckpointError, match=f"{named}.*--skip-check row-order") as refusal:
        bench.convert(state)
    assert "gate_proj" not in str(refusal.value)
    assert bench.convert(state, skip_check="row-order", dry_run=True).status == "planned"


def _heavily_trained(bench):
    amounts = iter(torch.linspace(0.02, 0.8, 21).tolist())
    return changed(bench.train().state_dict(), "", lambda value: value + next(amounts) * torch.randn_like(value))


def _rotated_far_beside_frozen_attention(bench):
    """Weight decay keeps the norm, while training replaces much of the direction."""
    return changed(models.llama(**WIDE).state_dict(), ".mlp.", lambda t: 0.65 * t + 0.15 * torch.randn_like(t))


def _only_the_first_head_trained(bench):
    state = models.llama(**WIDE).state_dict()
    for name in (name for name in state if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))):
        state[name][:16] += 0.05 * torch.randn(16, 64)
    return state


def _frequent_tokens_moved_further(bench):
    state = bench.train().state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        state[name][:23] += 0.1 * torch.randn(23, 64)
    return state


def _new_vocabulary(bench):
    state = changed(bench.train().state_dict(), "lm_head", lambda value: 0.2 * torch.randn_like(value))
    return changed(state, "embed_tokens", lambda value: value.flip(0))


def _pruned(bench):
    state = bench.train().state_dict()
    for name in (name for name in state if "proj" in name):
        rows = state[name].T if "o_proj" in name or "down_proj" in name else state[name]
        rows[len(rows) // 3 :] = 0
    return state


def _layers_exchanged(bench):
    state = bench.train().state_dict()
    return {name.replace("s.0.", "?").replace("s.1.", "s.0.").replace("?", "s.1."): t for name, t in state.items()}


def _layer_initialised_again(bench):
    return changed(bench.train().state_dict(), "1.mlp", lambda value: 0.02 * torch.randn_like(value))


def _from_scratch(bench):
    return tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(bench.base)).state_dict()


def _from_a_base_with_zeros(bench):
    state = changed(models.llama(**WIDE).state_dict(), "o_proj", torch.zeros_like)
    bench.replace_base_weights(changed(state, "down_proj", lambda value: 1e-4 * value))
    return bench.train().state_dict()


def _base_without_weights(bench):
    state = bench.train().state_dict()
    (bench.base / "model.safetensors").unlink()
    return state


@pytest.mark.parametrize(
    ("train", "code"),
    [
        (_heavily_trained, "unlike-base"),
        (_rotated_far_beside_frozen_attention, None),
        (_only_the_first_head_trained, None),
        (_frequent_tokens_moved_further, None),
        (_from_a_base_with_zeros, None),
        (_new_vocabulary, "unlike-base"),
        (_pruned, "unlike-base"),
        (_layer_initialised_again, "unlike-base"),
        (_layers_exchanged, "unrelated-to-base"),
        (_from_scratch, "unrelated-to-base"),
        (_base_without_weights, "no-base-weights"),
    ],
)
def test_a_sound_run_passes_strict(tmp_path, train, code):
    bench = Bench(tmp_path).publish(models.llama(**WIDE))
    assert noted(bench.convert(train(bench), strict=True, dry_run=True)) == {code} - {None}


def test_a_deep_model_may_lose_an_early_layer(tmp_path):
    bench = Bench(tmp_path).publish(models.llama(num_hidden_layers=16))
    live = bench.train()
    del live.model.layers[1]
    live.config.num_hidden_layers = 15
    live.config.save_pretrained(bench.checkpoint)
    assert bench.convert(live, strict=True, dry_run=True).status == "planned"


def test_experts_that_start_as_copies_may_be_initialised_again(tmp_path):
    model = models.mixtral(**WIDE)
    model.load_state_dict(changed(model.state_dict(), "experts", lambda value: value[:1].expand_as(value)))
    bench = Bench(tmp_path).publish(model)
    state = changed(bench.train().state_dict(), "experts", lambda t: torch.cat([t[:2], 0.2 * torch.randn_like(t[2:])]))
    assert "unlike-base" in noted(bench.convert(state, strict=True, dry_run=True))


def test_a_classifier_whose_head_starts_anew_passes_strict(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertForSequenceClassification, num_labels=20))
    live = bench.train()
    live.classifier.reset_parameters()
    assert "base" in passed(bench.convert(live, strict=True))


def test_a_loss_far_worse_than_chance_draws_a_note_and_passes_strict(tmp_path):
    bench = Bench(tmp_path).publish(models.llama())
    state = bench.train().state_dict()
    assert not noted(bench.convert(state))
    state = changed(state, "model.norm", lambda value: 20 * value)
    assert noted(bench.convert(state, strict=True, overwrite=True)) == {"high-loss"}


@pytest.fixture
def remote(tmp_path):
    """A checkpoint of 64 ranks, and its base in a bucket."""
    bench, bucket = Bench(tmp_path), fsspec.filesystem("memory")
    bench.publish(models.llama(**WIDE | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 32768}))
    write_trainer_checkpoint(bench.train().state_dict(), bench.checkpoint, 64)
    bucket.put(str(bench.base), "/sampled/base", recursive=True)
    yield bench
    bucket.rm("/sampled", recursive=True)


def test_a_remote_base_costs_few_requests_and_bytes_and_may_fail(remote, monkeypatch):
    sizes, read_into = [], RemoteStore.read_into

    def counted(self, path, offset, buffers):
        if path.endswith(".safetensors") and offset > 8:
            if sizes is None:
                raise CheckpointError("the network is down")
            sizes.append(sum(map(len, buffers)))
        read_into(self, path, offset, buffers)

    def plan():
        options = {"base": "memory://sampled/base", "output": remote.output, "dry_run": True, "strict": True}
        return fsdp_convert.convert(remote.checkpoint, **options)

    monkeypatch.setattr(RemoteStore, "read_into", counted)
    assert not noted(plan())
    assert 0 < len(sizes) < 128 and sum(sizes) < 0.01 * (remote.base / "model.safetensors").stat().st_size
    sizes = None
    assert noted(plan()) == {"base-unreadable"}


@st.composite
def _rearrangements(draw):
    """Steps that take a tensor of 4 x 6 apart and put it together in another order."""
    at = draw(st.integers(1, 3))
    steps = [
        lambda t: views.reshape(views.transpose(t), (4, 6)),
        lambda t: views.concat([views.narrow(t, 0, at, 4 - at), views.narrow(t, 0, 0, at)]),
        lambda t: views.reshape(views.permute(views.reshape(t, (2, 2, 6)), (1, 0, 2)), (4, 6)),
    ]
    return draw(st.lists(st.sampled_from(steps), max_size=3))


@given(_rearrangements(), _rearrangements(), st.sampled_from([1, 3, 100]))
def test_addresses_pair_each_stored_value_with_the_bases_for_the_same_weight(ours, theirs, gap):
    stored = trained = InMemory(torch.arange(24.0).view(4, 6))
    base = InMemory(torch.randn(4, 6))
    for step in ours:
        trained = step(trained)
    for step in theirs:
        base = step(base)
    addresses = Addresses(stored, [Pair("weight", trained, base)])
    wanted = addresses.read(Box((1, 2), (2, 3)))
    spans = addresses.spans(wanted, gap)
    found = values_at(wanted, spans, [span.matrix.read(span.box) for span in spans])
    by_stored_index = base.read().flatten()[trained.read().flatten().argsort()].view(4, 6)
    assert torch.equal(found, by_stored_index[1:3, 2:5].flatten())
