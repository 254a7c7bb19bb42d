"""Tensors that are unlike the base's, the sound runs that must not look so, and what the sample costs."""

import fsspec
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

import fsdp_convert
from fsdp_convert.errors import CheckpointError, VerificationError
from fsdp_convert.libraries.transformers.probe import TEXT
from fsdp_convert.storage.remote import RemoteStore
from fsdp_convert.tensors import views
from fsdp_convert.tensors.boxes import Box
from fsdp_convert.tensors.lazy import Held
from fsdp_convert.verification.evidence.addresses import Addresses, Pair, values_at
from tests.skeleton.bench import Bench, bert, said
from tests.training import models
from tests.training.synthetic import write_trainer_checkpoint
from tests.verification.outputs import passed

WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 4}


def _changed(state, part, change):
    return {name: change(value) if part in name else value for name, value in state.items()}


def _interleaved(state):
    return _changed(state, "q_proj", lambda value: value.view(4, 2, 8, -1).transpose(1, 2).reshape(value.shape))


def _transposed(state):
    return _changed(state, "o_proj", torch.t)


def _one_layer_reversed(state):
    return _changed(state, "1.mlp.down_proj", lambda value: value.flip(0))


def _half_reversed(state):
    return _changed(state, "up_proj", lambda value: torch.cat([value[:48], value[48:].flip(0)]))


def _names_mixed_up(state):
    return {
        name.replace("k_proj", "?").replace("v_proj", "k_proj").replace("?", "v_proj"): t for name, t in state.items()
    }


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (_interleaved, "q_proj"),
        (_transposed, "o_proj"),
        (_one_layer_reversed, "layers.1.mlp.down_proj"),
        (_half_reversed, "up_proj"),
        (_names_mixed_up, "k_proj"),
    ],
)
def test_tensors_unlike_the_bases_are_named_and_fail_strict(tmp_path, spoil, named):
    bench = Bench(tmp_path).publish(models.llama(**WIDE))
    state = spoil(bench.train().state_dict())
    with pytest.raises(VerificationError, match=named):
        bench.convert(state, strict=True)
    report = fsdp_convert.convert(bench.checkpoint, base=bench.base, output=bench.output, dry_run=True)
    assert "gate_proj" not in said(report, "warning")


def test_a_part_that_moved_far_beside_a_frozen_one_is_no_warning(tmp_path):
    bench = Bench(tmp_path).publish(model := models.llama(**WIDE))
    torch.manual_seed(0)
    state = _changed(model.state_dict(), ".mlp.", lambda value: value + 1.05 * value.std() * torch.randn_like(value))
    assert not said(bench.convert(state, verify="tensors"), "warning")


def test_fused_experts_are_compared_with_the_bases_separate_ones(tmp_path):
    bench = Bench(tmp_path).publish(models.mixtral())
    state = _changed(bench.train().state_dict(), "gate_up_proj", lambda value: value.roll(value.shape[1] // 2, 1))
    assert "experts.gate_up_proj" in said(bench.convert(state, verify="tensors"), "warning")


def _heavily_trained(bench):
    amounts = iter(torch.linspace(0.02, 0.8, 21).tolist())
    return _changed(bench.train().state_dict(), "", lambda value: value + next(amounts) * torch.randn_like(value))


def _rotated_far(bench):
    """Weight decay keeps the norm, while training replaces most of the direction."""
    return _changed(bench.train().state_dict(), "proj", lambda value: 0.4 * value + 0.18 * torch.randn_like(value))


def _new_head_and_embeddings(bench):
    state = _changed(bench.train().state_dict(), "lm_head", lambda value: 0.2 * torch.randn_like(value))
    return _changed(state, "embed_tokens", lambda value: 0.2 * torch.randn_like(value))


def _from_scratch(bench):
    return tf.LlamaForCausalLM(tf.AutoConfig.from_pretrained(bench.base)).state_dict()


def _from_another_base(bench):
    return models.randomized(models.llama(**WIDE), seed=5).state_dict()


def _from_a_base_with_zeros(bench):
    state = _changed(models.llama(**WIDE).state_dict(), "o_proj", torch.zeros_like)
    bench.replace_base_weights(_changed(state, "down_proj", lambda value: 1e-4 * value))
    return bench.train().state_dict()


def _base_without_weights(bench):
    state = bench.train().state_dict()
    (bench.base / "model.safetensors").unlink()
    return state


@pytest.mark.parametrize(
    ("train", "note"),
    [
        (_heavily_trained, ""),
        (_rotated_far, ""),
        (_from_a_base_with_zeros, ""),
        (_new_head_and_embeddings, "lm_head.weight: unlike the base's"),
        (_from_scratch, "from scratch"),
        (_from_another_base, "from another base"),
        (_base_without_weights, "no base weights to compare with"),
    ],
)
def test_a_sound_run_passes_strict(tmp_path, train, note):
    bench = Bench(tmp_path).publish(models.llama(**WIDE))
    notes = said(bench.convert(train(bench), strict=True), "note")
    assert note in notes and bool(note) == bool(notes)


def test_a_classifier_whose_head_starts_anew_passes_strict(tmp_path):
    bench = Bench(tmp_path).publish(bert(tf.BertForSequenceClassification, num_labels=20))
    live = bench.train()
    live.classifier.reset_parameters()
    assert "base" in passed(bench.convert(live, strict=True))


@pytest.fixture
def remote(tmp_path):
    """A checkpoint of 64 ranks, and its base in a bucket."""
    bench, bucket = Bench(tmp_path), fsspec.filesystem("memory")
    bench.publish(models.llama(**WIDE | {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 32768}))
    write_trainer_checkpoint(bench.train().state_dict(), bench.checkpoint, 64)
    bucket.put(str(bench.base), "/likeness/base", recursive=True)
    yield bench
    bucket.rm("/likeness", recursive=True)


def test_a_remote_base_costs_few_requests_and_bytes_and_may_fail(remote, monkeypatch):
    sizes, read_into = [], RemoteStore.read_into

    def counted(self, path, offset, buffers):
        if path.endswith(".safetensors") and offset > 8:
            if sizes is None:
                raise CheckpointError("the network is down")
            sizes.append(sum(map(len, buffers)))
        read_into(self, path, offset, buffers)

    def plan():
        options = {"base": "memory://likeness/base", "output": remote.output, "dry_run": True, "strict": True}
        return fsdp_convert.convert(remote.checkpoint, **options)

    monkeypatch.setattr(RemoteStore, "read_into", counted)
    assert not said(plan(), "note")
    assert 0 < len(sizes) < 64 and sum(sizes) < 0.01 * (remote.base / "model.safetensors").stat().st_size
    sizes = None
    assert "the network is down" in said(plan(), "note")


def test_a_loss_at_chance_is_a_warning_if_the_base_had_learnt(tmp_path):
    """Norms are not sampled, so only the loss can show this fault, and no trainer_state.json helps."""
    base, ids = models.llama(**WIDE), models.tokenizer()(TEXT, return_tensors="pt").input_ids[:, :16]
    base.lm_head.weight.data[40:] *= 0.3  # rows of unequal size, as long training leaves them
    optimizer = torch.optim.Adam(base.parameters(), lr=3e-3)
    for _ in range(20):
        base(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    bench = Bench(tmp_path).publish(base)
    assert not said(bench.convert(base), "warning")
    warning = said(bench.convert(_changed(base.state_dict(), "model.norm", torch.neg), overwrite=True), "warning")
    assert "worse than chance" in warning and "the base's is" in warning
    assert not said(bench.convert(_from_scratch(bench), overwrite=True), "warning")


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
    stored = trained = Held(torch.arange(24.0).view(4, 6))
    base = Held(torch.randn(4, 6))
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
