"""What no file tells is asked on a terminal, and refused anywhere else."""

import io
import json

import pytest

from tests.lora.runs import ALPHA, Run, Scenario, lora
from tests.training import models


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def words(tmp_path):
    """A command for two steps of an adapter, which lacks both its alpha and the tokenizer of its added tokens."""
    run = Run(Scenario(lora(modules_to_save=["embed_tokens", "lm_head"]), vocab_size=80), tmp_path)
    models.tokenizer().save_pretrained(run.base)
    (tmp_path / "run").mkdir()
    for step in (1, 2):
        run.save().rename(tmp_path / f"run/checkpoint-{step}")
    return ["run", "--base", "base", "--step", "all", "-o", "out", "--verify", "tensors", "--json"]


def test_each_question_is_asked_once_for_all_steps_until_its_answer_is_valid(words, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", Terminal(f"twelve\n0\n{ALPHA}\nbase\n"))
    assert [report["status"] for report in cli.inline(*words).succeeded().json_lines()] == ["written"] * 2
    configs = [json.loads(file.read_text()) for file in tmp_path.glob("out/*/adapter_config.json")]
    assert [config["lora_alpha"] for config in configs] == [ALPHA] * 2


@pytest.mark.parametrize(
    ("stdin", "option"),
    [(io.StringIO(f"{ALPHA}\n"), "--lora-alpha"), (Terminal(""), "--lora-alpha"), (Terminal("12\n"), "--tokenizer")],
    ids=["pipe", "no answer", "one answer"],
)
def test_without_an_answer_the_option_is_named_and_nothing_is_written(words, cli, monkeypatch, tmp_path, stdin, option):
    monkeypatch.setattr("sys.stdin", stdin)
    cli.inline(*words).refused(option)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_watch_stops_at_the_first_step_that_needs_an_answer(words, cli):
    result = cli("watch", "run", "--base", "base", "-o", "out", "--json").refused("--lora-alpha")
    assert not result.json_lines()
