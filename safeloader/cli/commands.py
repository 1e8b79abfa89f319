"""The commands, their options and their exit codes."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from safeloader.auditing import audit
from safeloader.cli.targets import examine_target, load_function, load_runnable
from safeloader.errors import ConfigError, LintError
from safeloader.graph.drawing import Note, as_graphviz, as_tree
from safeloader.linting import catalogue
from safeloader.linting.findings import COLOURS, Report
from safeloader.linting.strictness import STRICTNESSES, check_rule_name, refuses
from safeloader.profiling import profile
from safeloader.sources.files import needing_extra

_WRONG_CALL = 2
_NOT_CHECKED = 3  # The audit found no fault, but could have missed one.
_COUNTS = {
    "--workers": "worker processes on each rank (default: the loader's, or 0)",
    "--num-streams": "a fixed number of streams (default: the loader's, or one for each worker)",
    "--world-size": "ranks in the job (default: 1)",
    "--max-skipped": "leave out up to this many bad samples, and go on (default: the loader's, or 0)",
    "--retries": "further attempts after an I/O error (default: the loader's, or 0)",
}


def main(argv: Sequence[str] | None = None) -> int:
    """0 for a clean pipeline, 1 for a faulty one, 2 for a wrong call, 3 for an audit that could not tell."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ConfigError as error:
        print(f"safeloader {arguments.command}: {error}", file=sys.stderr)
        return _WRONG_CALL


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="safeloader", description="Lint, audit, profile and draw pipelines, and index files."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def add(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary)
        command.set_defaults(run=run)
        return command

    command = add("lint", _lint, "check a pipeline without running it")
    _add_target(command, "--world-size")
    command.add_argument(
        "--strictness", choices=STRICTNESSES, default="standard", help="which findings make the exit code 1"
    )
    command.add_argument("--format", choices=("text", "json"), default="text")

    command = add("audit", _audit, "run a pipeline, and compare what arrives with a serial pass")
    _add_target(command, "--world-size", "--max-skipped", "--retries")
    command.add_argument(
        "--key", metavar="FUNCTION", help="train.py:sample_id; gives what identifies a sample"
    )
    for name, kind, metavar, meaning in (
        ("epochs", int, "N", "epochs to compare (default: %(default)s)"),
        ("limit", int, "N", "stop each epoch after this many samples"),
        ("timeout", float, "SECONDS", "a silence that counts as a hang (default: %(default)s)"),
        ("seed", int, "N", "for the loader and the global generators (default: %(default)s)"),
    ):
        default = inspect.signature(audit).parameters[name].default
        command.add_argument(f"--{name}", type=kind, metavar=metavar, default=default, help=meaning)
    command.add_argument(
        "--uneven-ranks",
        choices=("drop", "balance", "keep", "error"),
        help="(default: the loader's, or balance)",
    )
    command.add_argument("--no-resume", action="store_true", help="do not try a resume")
    command.add_argument(
        "--strict", action="store_true", help="exit with 3 if anything at all could not be checked"
    )
    command.add_argument("--format", choices=("text", "json"), default="text")

    command = add("profile", _profile, "run a pipeline for a few seconds, and show where the time goes")
    _add_target(command, "--max-skipped", "--retries")
    seconds = inspect.signature(profile).parameters["seconds"].default
    command.add_argument(
        "--seconds", type=float, default=seconds, help="how long to read (default: %(default)s)"
    )
    formats = command.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=("text", "json", "dot", "svg"), default="text")
    formats.add_argument("--json", action="store_const", const="json", dest="format", help="as --format json")
    command.set_defaults(world_size=None)

    command = add("graph", _graph, "draw a pipeline, with its findings")
    _add_target(command, "--world-size")
    command.add_argument("--format", choices=("text", "dot", "svg"), default="text")

    command = add("index", _index, "write the index of from_files beside the data, for every later job")
    command.add_argument("files", metavar="FILES", nargs="+", help="paths, URLs, globs or brace patterns")
    command.add_argument(
        "--cache-dir", help="as for from_files; files that are indexed there are not read again"
    )

    choice = add("rule", _rule, "list the rules, or explain one").add_mutually_exclusive_group()
    choice.add_argument("name", metavar="NAME", nargs="?")
    choice.add_argument("--markdown", action="store_true", help="print every rule's page as Markdown")
    return parser


def _add_target(command: argparse.ArgumentParser, *more_counts: str) -> None:
    command.add_argument(
        "target",
        metavar="TARGET",
        help="train.py:make_pipe or package.module:pipe; a DataPipe, a loader, or a function that gives one",
    )
    for name in "--workers", "--num-streams", *more_counts:
        command.add_argument(name, type=int, metavar="N", help=_COUNTS[name])


def _lint(arguments: argparse.Namespace) -> int:
    try:
        report = examine_target(arguments)[1]
    except LintError as refusal:  # The target built a SafeDataLoader2, which has run the lint.
        report = refusal.report
    if arguments.strictness == "off":
        report = Report(note="Nothing was checked: the strictness is off.")
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(report.to_json() if arguments.format == "json" else report.render(colour=colour))
    return int(refuses(arguments.strictness, report))


def _audit(arguments: argparse.Namespace) -> int:
    pipe, service, share, options = load_runnable(arguments)
    with _output_to_stderr():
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
            num_streams=options.num_streams,
            optimize=options.optimize,
            resume=None if arguments.no_resume else options.resume,
            rules={name: "off" for name, action in options.checks.actions.items() if action != "raise"},
        )
    if options.epoch_length is not None:
        unchecked = f"epochs of epoch_length={options.epoch_length}. The pipe was read without it"
        report = replace(report, unchecked=(*report.unchecked, unchecked))
    print(report.to_json() if arguments.format == "json" else report)
    if report.outcome == "failed":
        return 1
    return 0 if report.outcome == "passed" or (report.ok and not arguments.strict) else _NOT_CHECKED


def _profile(arguments: argparse.Namespace) -> int:
    _check_can_draw(arguments.format)
    pipe, service, share, options = load_runnable(arguments)
    with _output_to_stderr():
        report = profile(
            pipe,
            service,
            seconds=arguments.seconds,
            share=share,
            max_skipped=options.max_skipped,
            retries=options.retries,
            num_streams=options.num_streams,
        )
    if arguments.format in ("text", "json"):
        print(report.to_json() if arguments.format == "json" else report)
    else:
        _print_drawing(report.to_graphviz(), arguments.format)
    return 0


def _graph(arguments: argparse.Namespace) -> int:
    _check_can_draw(arguments.format)
    try:
        plan, report = examine_target(arguments)
    except LintError as refusal:
        raise ConfigError(f"{refusal}\n\nTo draw it, name the pipe and not its loader.") from refusal
    if plan is None:
        raise ConfigError(report.summary)
    marks: dict[int, list[Note]] = {}
    for finding in report.findings:
        if finding.step is not None:
            mark = Note(f"{finding.severity}[{finding.rule}]", COLOURS[finding.severity])
            marks.setdefault(finding.step, []).append(mark)
    if arguments.format == "text":
        print(as_tree(plan.flow, plan.topology.workers, marks))
    else:
        _print_drawing(as_graphviz(plan.flow, plan.topology.workers, marks), arguments.format)
    return 0


def _index(arguments: argparse.Namespace) -> int:
    try:
        with needing_extra():
            from safeloader.sources.files import access, index

            written = index.write_beside(arguments.files, access.cache_folder(arguments.cache_dir))
    except OSError as error:
        raise ConfigError(str(error)) from error
    errors = [entry.error() for entries in written.values() for entry in entries if entry.damage]
    for url, entries in written.items():
        samples = sum(entry.samples for entry in entries)
        print(f"{url}: {samples:,} samples in {len(entries):,} {'file' if len(entries) == 1 else 'files'}")
    for each in errors:
        print(each, file=sys.stderr)
    return 1 if errors else 0


def _rule(arguments: argparse.Namespace) -> int:
    if arguments.name is None:
        print(catalogue.markdown() if arguments.markdown else catalogue.listing())
    else:
        check_rule_name(arguments.name)
        print(catalogue.page(catalogue.RULES[arguments.name]))
    return 0


def _check_can_draw(form: str) -> None:
    if form == "svg" and shutil.which("dot") is None:
        raise ConfigError("SVG needs Graphviz's dot program on the PATH. Install it, or use --format dot.")


def _print_drawing(drawing: Any, form: str) -> None:
    print(drawing.source if form == "dot" else drawing.pipe("svg", encoding="utf-8"), end="")


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """What the pipeline prints, in whichever process, must not end up in the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
