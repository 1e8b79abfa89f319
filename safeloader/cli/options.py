"""The options that the commands share: a target, and how it will be run."""

from __future__ import annotations

import argparse
import copy
import os
import sys
from typing import Any

from torch.utils.data import DataLoader

from safeloader.cli.targets import load_target
from safeloader.linting.findings import Report
from safeloader.linting.scene import Scene
from safeloader.linting.targets import examine
from safeloader.services.checks import check_count
from safeloader.services.topology import topology_of
from safeloader.upstream.api import (
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)


def add_target_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="train.py:make_pipe or package.module:pipe; a DataPipe, a loader, or a function "
        "that returns one",
    )
    parser.add_argument(
        "--workers", type=int, metavar="N", help="worker processes on each rank (default: the loader's, or 0)"
    )
    parser.add_argument("--world-size", type=int, metavar="N", help="ranks in the job (default: 1)")


def service_for(workers: int, *, distributed: bool, start_method: str | None = None) -> Any:
    """The reading service that a script would use for this many workers."""
    local = MultiProcessingReadingService(workers, start_method) if workers else InProcessReadingService()
    if distributed:
        return SequentialReadingService(DistributedReadingService(), local)
    return local if workers else None


def check_target_options(arguments: argparse.Namespace) -> None:
    if arguments.workers is not None:
        check_count("--workers", arguments.workers)
    if arguments.world_size is not None:
        check_count("--world-size", arguments.world_size, least=1)


def examine_target(arguments: argparse.Namespace) -> tuple[Scene | None, Report]:
    check_target_options(arguments)
    target, workers, service = load_target(arguments.target), arguments.workers, None
    if isinstance(target, DataLoader):
        if workers is not None:
            target = copy.copy(target)
            target.num_workers = workers
    elif not isinstance(target, DataLoader2):
        service = service_for(workers or 0, distributed=(arguments.world_size or 1) > 1)
    elif workers is not None:
        own = topology_of(target.reading_service)
        service = service_for(workers, distributed=own.shards_ranks, start_method=own.start_method)
        service = service or InProcessReadingService()
    return examine(target, service, arguments.world_size, None)


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
