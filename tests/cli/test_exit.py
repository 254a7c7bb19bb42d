"""The command ends its own process without the interpreter's teardown, and never another program's."""

import subprocess
import sys

AS_SCRIPT = """
from fsdp_convert.cli import main

class Torn:
    def __del__(self, write=__import__("os").write):
        write(1, b"teardown")

kept = Torn()
main()
"""
WITHIN_A_PROGRAM = """
import runpy, sys
try:
    runpy.run_module("fsdp_convert", run_name="__main__", alter_sys=True)
except SystemExit as ending:
    sys.exit(40 + ending.code)
"""


def run(program):
    return subprocess.run([sys.executable, "-c", program, "inspect", "absent"], capture_output=True, text=True)


def test_the_command_exits_with_its_status_and_message_before_the_teardown():
    done = run(AS_SCRIPT)
    assert (done.returncode, "absent" in done.stderr, "teardown" in done.stdout) == (1, True, False)


def test_a_program_that_runs_the_command_keeps_its_own_status():
    assert run(WITHIN_A_PROGRAM).returncode == 41
