"""`safeloader graph`."""

from __future__ import annotations

import argparse
import shutil
from typing import Any

from safeloader.cli.options import add_target_options, examine_target
from safeloader.errors import ConfigError, LintError
from safeloader.linting.findings import COLOURS
from safeloader.plan.drawing import Mark, as_graphviz, as_tree


def register(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("graph", help="draw a pipeline, with its findings")
    add_target_options(parser)
    parser.add_argument("--format", choices=("text", "dot", "svg"), default="text")
    return parser


def run(arguments: argparse.Namespace) -> int:
    try:
        plan, report = examine_target(arguments)
    except LintError as refusal:
        raise ConfigError(f"{refusal}\n\nTo draw it, name the pipe and not its loader.") from refusal
    if plan is None:
        raise ConfigError(report.summary)
    marks: dict[int, list[Mark]] = {}
    for finding in report.findings:
        if finding.step is not None:
            mark = Mark(f"{finding.severity}[{finding.rule}]", COLOURS[finding.severity])
            marks.setdefault(finding.step, []).append(mark)
    if arguments.format == "text":
        print(as_tree(plan.flow, plan.topology.workers, marks))
        return 0
    drawing = as_graphviz(plan.flow, plan.topology.workers, marks)
    if arguments.format == "svg" and shutil.which("dot") is None:
        raise ConfigError("SVG needs Graphviz's dot program on the PATH. Install it, or use --format dot.")
    print(drawing.source if arguments.format == "dot" else drawing.pipe("svg", encoding="utf-8"), end="")
    return 0
