"""`safeloader lint`."""

from __future__ import annotations

import argparse
from typing import Any

from safeloader.cli.options import add_target_options, examine_target, wants_colour
from safeloader.errors import LintError
from safeloader.linting.findings import Report
from safeloader.linting.strictness import STRICTNESSES, refuses


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("lint", help="check a pipeline without running it")
    add_target_options(parser)
    parser.add_argument(
        "--strictness", choices=STRICTNESSES, default="standard", help="which findings make the exit code 1"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    return parser


def run(arguments: argparse.Namespace) -> int:
    try:
        report = examine_target(arguments)[1]
    except LintError as refusal:  # The target built a SafeDataLoader2, which has done the work.
        report = refusal.report
    if arguments.strictness == "off":
        report = Report(note="Nothing was checked: the strictness is off.")
    print(report.to_json() if arguments.format == "json" else report.render(colour=wants_colour()))
    return int(refuses(arguments.strictness, report))
