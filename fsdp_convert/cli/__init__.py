"""The command line. It parses and prints, and decides nothing."""

from fsdp_convert.cli.commands import main

__all__ = ["main"]
