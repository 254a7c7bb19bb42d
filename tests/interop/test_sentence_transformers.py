"""A published embedding model, fine-tuned on real FSDP ranks."""

import sentence_transformers
import torch

import fsdp_convert
from tests.libraries.training import run_usage, train_on_ranks
from tests.training.ranks import run_on_ranks

BASE = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sits on the mat.", "Shards are joined into one model."]


def embed(model):
    return model(model.preprocess(TEXTS))["sentence_embedding"]


def _train(folder):
    return train_on_ranks(sentence_transformers.SentenceTransformer(BASE, device="cpu"), embed, folder)[1]


def test_the_embeddings_are_the_live_models(tmp_path):
    untrained = sentence_transformers.SentenceTransformer(BASE, device="cpu").encode(TEXTS, convert_to_tensor=True)
    expected = run_on_ranks(2, _train, tmp_path / "checkpoint-2", timeout=600)[0]
    report = fsdp_convert.convert(tmp_path / "checkpoint-2", base=BASE, output=tmp_path / "out", strict=True)
    model = run_usage(report, sentence_transformers=sentence_transformers)["model"]
    torch.testing.assert_close(model.encode(TEXTS, convert_to_tensor=True), expected, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(untrained, expected, atol=1e-2)
