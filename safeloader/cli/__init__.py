"""The command line. Each subcommand is a module with `register(commands)` and `run(arguments)`."""

from safeloader.cli.program import main

__all__ = ["main"]
