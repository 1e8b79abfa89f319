"""`safeloader profile`."""

from __future__ import annotations

import argparse
import inspect
import shutil
from typing import Any

from safeloader.cli.options import add_fault_options, add_target, load_runnable, output_to_stderr
from safeloader.errors import ConfigError
from safeloader.profiling import profile


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "profile", help="run a pipeline for a few seconds, and show where the time goes"
    )
    add_target(parser)
    seconds = inspect.signature(profile).parameters["seconds"].default
    parser.add_argument(
        "--seconds", type=float, default=seconds, help="how long to read (default: %(default)s)"
    )
    add_fault_options(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=("text", "json", "dot", "svg"), default="text")
    formats.add_argument("--json", action="store_const", const="json", dest="format", help="as --format json")
    parser.set_defaults(world_size=None)
    return parser


def run(arguments: argparse.Namespace) -> int:
    if arguments.format == "svg" and shutil.which("dot") is None:
        raise ConfigError("SVG needs Graphviz's dot program on the PATH. Install it, or use --format dot.")
    pipe, service, share, options = load_runnable(arguments, "profile")
    with output_to_stderr():
        report = profile(
            pipe,
            service,
            seconds=arguments.seconds,
            share=share,
            max_skipped=options.max_skipped,
            retries=options.retries,
        )
    if arguments.format in ("text", "json"):
        print(report.to_json() if arguments.format == "json" else report)
    else:
        drawing = report.to_graphviz()
        print(drawing.source if arguments.format == "dot" else drawing.pipe("svg", encoding="utf-8"), end="")
    return 0
