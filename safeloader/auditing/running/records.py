"""What is audited, the ways of reading it, and what one reading leaves."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any

from safeloader.execution.skips import Skipped
from safeloader.options import Options
from safeloader.plan.flow import Flow
from safeloader.plan.plan import Plan
from safeloader.plan.topology import Topology
from safeloader.services.topology import topology_of
from safeloader.upstream.api import DataPipe

MAIN_PROCESS = -1  # In place of a worker's number.


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A pipe, how it will be run, and how its samples are told apart."""

    pipe: DataPipe
    service: Any
    world_size: int
    key: Callable[[Any], Any] | None
    timeout: float
    options: Options = field(default_factory=Options)  # As the loader will be given them.
    share: tuple[object, ...] = ()
    classic_workers: int | None = None  # If set, torch's DataLoader runs the pipe.

    @cached_property
    def topology(self) -> Topology:
        return topology_of(self.service, self.world_size)

    @property
    def replicas(self) -> int:
        """How many copies of a stage run."""
        return max(self.classic_workers or self.topology.workers, 1) * self.world_size

    @cached_property
    def flow(self) -> Flow:
        return Plan(self.pipe, self.topology).flow


class Parallelism(Enum):
    """How many processes read in a pass."""

    SERIAL = auto()  # One process reads everything.
    ONE_WORKER = auto()  # One rank and at most one worker, which get the shared seeds that many would.
    FULL = auto()


@dataclass(frozen=True)
class PassConfig:
    """One way of reading the pipeline. Equal values give equal results, so each is run once."""

    parallelism: Parallelism
    seed: int
    limit: int  # Samples in an epoch, on all ranks together.
    epochs: int = 1
    noise: int = 0  # Varies the randomness that workers and ranks do not share.
    shared_noise: int = 0  # Varies the randomness that they do.
    same_shuffles: bool = False  # `noise` leaves alone the stages that the loader seeds.
    lockstep: bool = False  # Uneven ranks are cut short, and `fullsync` runs.
    whole_batches: bool = False  # No batch drops its last samples.
    single_batches: bool = False  # The batches whose samples cannot be followed hold one sample.
    taps: frozenset[int] = frozenset()  # Record what these steps yield, in place of what the loader does.
    as_worker: bool = False  # `get_worker_info()` answers in a serial pass.
    observed: bool = False  # The workers write down what they draw.
    unedited: bool = False  # Every stage runs as the user wrote it, and whole items are compared.
    rebuilt: bool = False  # What is unseeded comes out otherwise, as in a script that is started again.
    save_at: int = 0  # Save a state after this many items of the last epoch.
    states: tuple[bytes, ...] = ()  # One for each rank to resume from.
    wanted: frozenset[int] = frozenset()  # Describe these samples, and stop once all have been seen.


@dataclass
class Delivery:
    """What one rank got in one epoch, or the next part of that."""

    digests: array[int] = field(default_factory=lambda: array("q"))
    sizes: array[int] = field(default_factory=lambda: array("i"))  # The samples in each item.
    workers: array[int] = field(default_factory=lambda: array("h"))  # Who supplied each item.
    labels: dict[int, str] = field(default_factory=dict)  # Of a few samples.
    limited: bool = False  # The limit ended it.
    random: bool = False  # Chance may have decided which samples it has.
    skipped: tuple[Skipped, ...] = ()  # What `max_skipped` left out.
    state: bytes | None = None  # Pickled with the global generators' states, if the pass was to save one.

    def add(self, digests: list[int], labels: dict[int, str], worker: int) -> None:
        """Note one item."""
        self.digests.extend(digests)
        self.sizes.append(len(digests))
        self.workers.append(worker)
        self.labels.update(labels)

    def extend(self, more: Delivery) -> None:
        self.digests += more.digests
        self.sizes += more.sizes
        self.workers += more.workers
        self.labels.update(more.labels)
        self.limited, self.random, self.skipped = more.limited, more.random, more.skipped
        self.state = self.state or more.state


Epoch = list[Delivery]  # One for each rank.


@dataclass(frozen=True)
class Record:
    """What one pass found."""

    epochs: list[Epoch]
    drawn_alike: tuple[str, ...]


class PassFailed(Exception):
    """The pipeline crashed or hung. The message says how."""

    def __init__(self, message: str, stage: str | None = None) -> None:
        super().__init__(message)
        self.stage = stage
