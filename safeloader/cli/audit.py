"""`safeloader audit`."""

from __future__ import annotations

import argparse
import inspect
from dataclasses import replace
from typing import Any

from safeloader.auditing import audit
from safeloader.cli.options import (
    add_fault_options,
    add_target_options,
    load_runnable,
    output_to_stderr,
)
from safeloader.cli.targets import load_function

_DEFAULTS = {name: each.default for name, each in inspect.signature(audit).parameters.items()}
_NOT_CHECKED = 3  # The exit status when no fault was found, but one could have been missed.


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "audit", help="run a pipeline, and compare what arrives with a serial pass"
    )
    add_target_options(parser)
    parser.add_argument(
        "--key", metavar="FUNCTION", help="train.py:sample_id; gives what identifies a sample"
    )
    for name, kind, metavar, meaning in (
        ("epochs", int, "N", "epochs to compare (default: %(default)s)"),
        ("limit", int, "N", "stop each epoch after this many samples"),
        ("timeout", float, "SECONDS", "a silence that counts as a hang (default: %(default)s)"),
        ("seed", int, "N", "for the loader and the global generators (default: %(default)s)"),
    ):
        parser.add_argument(f"--{name}", type=kind, metavar=metavar, default=_DEFAULTS[name], help=meaning)
    parser.add_argument(
        "--uneven-ranks",
        choices=("drop", "balance", "keep", "error"),
        help="(default: the loader's, or balance)",
    )
    add_fault_options(parser)
    parser.add_argument("--no-resume", action="store_true", help="do not try a resume")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 3 if anything at all could not be checked"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text")
    return parser


def run(arguments: argparse.Namespace) -> int:
    pipe, service, share, options = load_runnable(arguments, "audit")
    with output_to_stderr():
        report = audit(
            pipe,
            service,
            world_size=arguments.world_size or 1,
            epochs=arguments.epochs,
            key=arguments.key and load_function(arguments.key),
            limit=arguments.limit,
            timeout=arguments.timeout,
            seed=arguments.seed,
            uneven_ranks=arguments.uneven_ranks or options.uneven_ranks,
            process_group=None if arguments.world_size else options.process_group,
            share=share,
            max_skipped=options.max_skipped,
            retries=options.retries,
            optimize=options.optimize,
            resume=None if arguments.no_resume else options.resume,
        )
    if options.epoch_length is not None:
        unchecked = f"epochs of epoch_length={options.epoch_length}. The pipe was read without it"
        report = replace(report, unchecked=(*report.unchecked, unchecked))
    print(report.to_json() if arguments.format == "json" else report)
    if report.outcome == "failed":
        return 1
    return 0 if report.outcome == "passed" or (report.ok and not arguments.strict) else _NOT_CHECKED
