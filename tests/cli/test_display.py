"""Text reaches terminals, pipes and files whole, and as text."""

import fcntl
import os
import pty
import struct
import sys
import termios
from contextlib import contextmanager
from functools import partial

import pytest

from fsdp_convert.cli.display import Display

ESCAPE = "\x1b]0;title\x07"


@contextmanager
def terminal(columns):
    """Make stderr a terminal, and give a function that returns what it has shown."""
    screen, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with os.fdopen(screen, "rb", 0) as reader, os.fdopen(device, "w") as writer, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", writer)
        patch.setenv("TERM", "xterm")

        def shown():
            print("<end>", end="", file=writer, flush=True)
            data = b""
            while not data.endswith(b"<end>"):
                data += reader.read(1 << 16)
            return data.decode().removesuffix("<end>")

        yield shown


@pytest.fixture
def display():
    return Display(as_json=False, quiet=False, verbose=False)


def test_the_progress_bar_shows_an_escape_as_text(display):
    with terminal(80) as shown:
        display.stage(f"writing {ESCAPE}")
        display.clear()
        text = shown()
    assert ESCAPE not in text
    assert r"\x1b]0;title\x07" in text


@pytest.mark.parametrize("words", [[f"caf\udce9{ESCAPE}"], ["push", "out", "repo", f"caf\udce9{ESCAPE}", "--verbose"]])
def test_errors_spell_out_escapes_and_undecodable_bytes(cli, words):
    assert r"caf\xe9\x1b]0;title\x07" in cli(*words).stderr


def test_a_terminal_breaks_no_word_path_or_command(display):
    pieces = ["--trust-remote-code", "/data/" + "long-name/" * 6, "`hf download org/base --revision main`"]
    message = " and some plain words ".join(pieces * 2)
    with terminal(50) as shown:
        display.error(message)
        lines = shown().splitlines()
    assert " ".join(lines).split() == ["error:", *message.split()]
    assert [sum(piece in line for line in lines) for piece in pieces] == [2, 2, 2]
    assert all(len(line) <= 50 or line.strip() == pieces[1] for line in lines)


def test_a_log_file_keeps_a_message_on_one_line(display, capsys):
    display.warning("word " * 100)
    assert capsys.readouterr().err.count("\n") == 1


def close_the_reader(*descriptors):
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in descriptors:
        os.dup2(writer, descriptor)


@pytest.mark.parametrize("descriptors", [(1,), (1, 2)])
def test_a_closed_pipe_does_not_stop_the_work(cli, case, tmp_path, descriptors):
    words = [case("run-folder").checkpoint, "--raw", "--step", "4,8", "-o", "out", *["--verbose"] * (2 in descriptors)]
    assert cli(*words, before=partial(close_the_reader, *descriptors)).succeeded().stderr == ""
    assert len(list((tmp_path / "out").iterdir())) == 2


def fill_the_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_report_that_cannot_be_written_is_an_error(cli, case):
    cli("inspect", case("llama-full").checkpoint, "--json", before=fill_the_disk).refused("stdout", "No space left")
