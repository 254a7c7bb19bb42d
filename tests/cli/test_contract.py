"""Exit statuses, which stream carries what, and the flags that every command has."""

import os
import pty
import re
import subprocess
import sys
from functools import partial

import pytest

import fsdp_convert

COMMANDS = ["convert", "inspect", "verify", "prepare-resume", "push"]


@pytest.fixture
def words(case):
    return [*case("llama-full").arguments(), "--verify", "tensors"]


def test_a_conversion_prints_a_short_summary_and_nothing_else(cli, case, tmp_path):
    result = cli(*case("llama-full").arguments()).succeeded()
    labels = [line.split("  ")[0] for line in result.stdout.splitlines()]
    assert labels[0] == "checkpoint-2"
    assert len(labels) <= 7
    assert result.stderr == ""
    assert (tmp_path / "hf-checkpoint-2/config.json").is_file()


def test_json_is_one_object_for_each_output(cli, case):
    result = cli(*case("run-folder").arguments(), "--step", "4,12", "--json", "--verbose", "--dry-run").succeeded()
    assert [(line["status"], line["source"]["step"]) for line in result.json_lines()] == [
        ("planned", 4),
        ("planned", 12),
    ]


def test_one_failed_step_of_several_is_status_1_and_the_rest_are_written(cli, case):
    result = cli(*case("run-folder").arguments(), "--step", "3,4", "--json", "--verify", "tensors").refused("step 3")
    assert [line["status"] for line in result.json_lines()] == ["failed", "written"]


def test_quiet_keeps_only_warnings(cli, case):
    result = cli(*case("llama-full").arguments(), "--lora-alpha", 8, "--dry-run", "--quiet").succeeded()
    assert result.stdout == ""
    assert result.stderr.startswith("warning:") and "--lora-alpha" in result.stderr


def test_a_dry_run_lists_the_files_and_writes_none(cli, words, tmp_path):
    assert "model.safetensors" in cli(*words, "--dry-run").succeeded().stdout
    assert not list(tmp_path.iterdir())


def test_only_verbose_shows_stages_and_a_traceback(cli):
    assert cli("absent").refused("error:", "absent").stdout == ""
    verbose = cli("absent", "--verbose")
    assert (verbose.status, verbose.stdout) == (1, "")
    assert re.search(r"^ +\d+\.\d s ", verbose.stderr)
    assert "Traceback" in verbose.stderr


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("--base b", "'CKPT'"),
        ("ckpt --bsae b", "--base"),
        ("insepct ckpt", "'inspect'"),
        ("ckpt --peft --merge", "--peft and --merge"),
        ("ckpt --dtype int4", "bfloat16"),
        ("ckpt --step soon", "--step"),
        ("ckpt --threads 0", "--threads"),
        ("ckpt --lora-alpha nan", "--lora-alpha"),
        ("ckpt --max-shard-size big", "--max-shard-size"),
        ("ckpt --branch b", "--push-to-hub"),
        ("ckpt --output= --overwrite", "--output"),
        ("prepare-resume ckpt --for deepspeed", "trainer"),
        ("push out", "'REPO'"),
    ],
)
def test_wrong_usage_is_status_2(cli, line, phrase):
    assert cli(*line.split()).refused(phrase, status=2).stdout == ""


@pytest.mark.parametrize("before", [[], ["ckpt", "--base", "b"], ["--json"], *([name] for name in COMMANDS)])
def test_version_works_anywhere(cli, before):
    assert fsdp_convert.__version__ in cli(*before, "--version").succeeded().stdout


def test_display_flags_may_come_before_the_command(cli, case):
    assert cli("--json", "inspect", case("llama-full").checkpoint).succeeded().json_lines()[0]["complete"]


def test_help_lists_every_command_whole_and_the_options_of_convert(cli):
    text = cli("--help").succeeded().stdout
    assert all(word in text for word in [*COMMANDS, "--base", "--peft", "--merge"])
    assert "...\n" not in text[text.index("Commands:") :]


@pytest.mark.parametrize("words", [["-c", "import fsdp_convert"], ["-m", "fsdp_convert", "--help"]])
def test_importing_and_help_load_neither_torch_nor_transformers(words):
    run = subprocess.run([sys.executable, "-X", "importtime", *words], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "fsdp_convert" in imported
    assert not imported & {"torch", "transformers"}


def _stderr_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), 2)


def test_a_terminal_gets_a_bar_and_its_cursor_back(cli, words):
    screen, terminal = pty.openpty()
    try:
        result = cli(*words, env={"TERM": "xterm"}, before=partial(_stderr_to, os.ttyname(terminal))).succeeded()
        os.set_blocking(screen, False)
        with open(screen, "rb", closefd=False) as file:
            drawn = file.read().decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert "hf-checkpoint-2" in drawn
    assert "kB" in drawn
    assert drawn.rfind("\x1b[?25h") > drawn.rfind("\x1b[?25l")
    assert "\x1b" not in result.stdout
