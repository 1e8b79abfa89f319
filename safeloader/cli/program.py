"""Parse the command line, and turn the outcome into an exit code."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from safeloader.cli import audit, graph, index, lint, profile, rule
from safeloader.errors import ConfigError

_COMMANDS = (lint, audit, profile, graph, index, rule)
_WRONG_CALL = 2


def main(argv: Sequence[str] | None = None) -> int:
    """0 for a clean pipeline, 1 for a faulty one, 2 for a wrong call, 3 for an audit that could not tell."""
    parser = argparse.ArgumentParser(
        prog="safeloader", description="Lint, audit, profile and draw pipelines, and index files."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in _COMMANDS:
        command.register(commands).set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ConfigError as error:
        print(f"safeloader {arguments.command}: {error}", file=sys.stderr)
        return _WRONG_CALL
