"""The options that the commands share: a target, and how it will be run."""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from safeloader.cli.targets import load_target
from safeloader.errors import ConfigError, LintError
from safeloader.linting.findings import Report
from safeloader.linting.targets import examine
from safeloader.options import Options
from safeloader.plan.plan import Plan
from safeloader.services.checks import check_count
from safeloader.services.topology import leaves, topology_of
from safeloader.upstream.api import (
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from safeloader.upstream.internals import unsharded_pipe
from safeloader.upstream.services import arguments_of


def add_target_options(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks in the job (default: 1)")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="train.py:make_pipe or package.module:pipe; a DataPipe, a loader, or a function "
        "that returns one",
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="worker processes on each rank (default: the loader's, or 0)"
    )


def service_for(workers: int, *, distributed: bool) -> Any:
    """The reading service that a script would use for this many workers."""
    local = MultiProcessingReadingService(workers) if workers else InProcessReadingService()
    if distributed:
        return SequentialReadingService(DistributedReadingService(), local)
    return local if workers else None


def check_target_options(arguments: argparse.Namespace) -> None:
    if arguments.workers is not None:
        check_count("--workers", arguments.workers)
    if arguments.world_size is not None:
        check_count("--world-size", arguments.world_size, least=1)


def examine_target(arguments: argparse.Namespace) -> tuple[Plan | None, Report]:
    check_target_options(arguments)
    target, workers, service = load_target(arguments.target), arguments.workers, None
    if isinstance(target, DataLoader):
        if workers is not None:
            target = copy.copy(target)
            target.num_workers = workers
    else:
        service = service_of(target, arguments)
    return examine(target, service, arguments.world_size, None)


def service_of(target: Any, arguments: argparse.Namespace) -> Any:
    """The service that the options call for. None leaves a loader with its own."""
    if not isinstance(target, DataLoader2):
        return service_for(arguments.workers or 0, distributed=(arguments.world_size or 1) > 1)
    return None if arguments.workers is None else _with_workers(target.reading_service, arguments.workers)


def _with_workers(own: Any, workers: int) -> Any:
    """A loader's service with another number of workers, and its start method and hooks as they are."""
    pools = (arguments_of(part) for part in leaves(own) if isinstance(part, MultiProcessingReadingService))
    local = InProcessReadingService()
    if workers:
        local = MultiProcessingReadingService(**{**next(pools, {}), "num_workers": workers})
    distributed = topology_of(own).shards_ranks
    return SequentialReadingService(DistributedReadingService(), local) if distributed else local


def add_fault_options(parser: argparse.ArgumentParser) -> None:
    for name, meaning in (
        ("max-skipped", "leave out up to this many bad samples, and go on"),
        ("retries", "further attempts after an I/O error"),
    ):
        help_ = f"{meaning} (default: the loader's, or 0)"
        parser.add_argument(f"--{name}", type=int, metavar="N", help=help_)


class Runnable(NamedTuple):
    """A target, as a command that runs it needs it."""

    pipe: Any
    service: Any
    share: Any
    options: Options


def load_runnable(arguments: argparse.Namespace, verb: str) -> Runnable:
    """`verb` is what the command does to it. The command line's options replace a loader's own."""
    check_target_options(arguments)
    try:
        target = load_target(arguments.target)
    except LintError as refusal:
        raise ConfigError(f"{refusal}\n\nTo {verb} it, name the pipe and not its loader.") from refusal
    if isinstance(target, DataLoader):
        raise ConfigError(
            f"{arguments.target} gives a torch DataLoader, and the {verb} runs SafeDataLoader2. "
            "Name its pipe."
        )
    own = vars(target) if isinstance(target, DataLoader2) else {}
    given = {name: each for name in ("max_skipped", "retries") if (each := vars(arguments)[name]) is not None}
    return Runnable(
        unsharded_pipe(target) if own else target,
        service_of(target, arguments) or own.get("reading_service"),
        own.get("_share", ()),
        replace(own.get("_options", Options()), **given),
    )


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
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
