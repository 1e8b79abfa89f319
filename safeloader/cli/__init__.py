"""The command line."""

from safeloader.cli.commands import main

__all__ = ["main"]
