"""`safeloader profile`."""

from __future__ import annotations

import argparse
import inspect
import shutil
from typing import Any

from safeloader.cli.options import add_target, output_to_stderr, service_of
from safeloader.cli.targets import load_target
from safeloader.errors import ConfigError, LintError
from safeloader.options import Options
from safeloader.profiling import profile
from safeloader.services.checks import check_count
from safeloader.upstream.api import DATAPIPE_TYPES, DataLoader2
from safeloader.upstream.internals import unsharded_pipe


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "profile", help="run a pipeline for a few seconds, and show where the time goes"
    )
    add_target(parser)
    seconds = inspect.signature(profile).parameters["seconds"].default
    parser.add_argument(
        "--seconds", type=float, default=seconds, help="how long to read (default: %(default)s)"
    )
    for name, meaning in (
        ("max-skipped", "bad samples to leave out"),
        ("retries", "attempts after an I/O error"),
    ):
        parser.add_argument(
            f"--{name}", type=int, metavar="N", help=f"{meaning} (default: the loader's, or 0)"
        )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=("text", "json", "dot", "svg"), default="text")
    formats.add_argument("--json", action="store_const", const="json", dest="format", help="as --format json")
    parser.set_defaults(world_size=None)
    return parser


def run(arguments: argparse.Namespace) -> int:
    if arguments.workers is not None:
        check_count("--workers", arguments.workers)
    if arguments.format == "svg" and shutil.which("dot") is None:
        raise ConfigError("SVG needs Graphviz's dot program on the PATH. Install it, or use --format dot.")
    try:
        target = load_target(arguments.target)
    except LintError as refusal:
        raise ConfigError(f"{refusal}\n\nTo profile it, name the pipe and not its loader.") from refusal
    if not isinstance(target, (*DATAPIPE_TYPES, DataLoader2)):
        raise ConfigError(
            f"{arguments.target} gives a torch DataLoader, which cannot be timed. Name its pipe."
        )
    pipe, service, share = target, service_of(target, arguments), ()
    if isinstance(target, DataLoader2):
        pipe, share = unsharded_pipe(target), vars(target).get("_share", ())
        service = service or vars(target)["reading_service"]
    options = vars(target).get("_options", Options()) if isinstance(target, DataLoader2) else Options()
    with output_to_stderr():
        report = profile(
            pipe,
            service,
            seconds=arguments.seconds,
            share=share,
            max_skipped=options.max_skipped if arguments.max_skipped is None else arguments.max_skipped,
            retries=options.retries if arguments.retries is None else arguments.retries,
        )
    if arguments.format in ("text", "json"):
        print(report.to_json() if arguments.format == "json" else report)
    else:
        drawing = report.to_graphviz()
        print(drawing.source if arguments.format == "dot" else drawing.pipe("svg", encoding="utf-8"), end="")
    return 0
