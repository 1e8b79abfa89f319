"""The loader's settings for running a pipeline, as one value."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Literal, Protocol, cast

from safeloader.errors import Checks

UnevenRanks = Literal["drop", "keep", "error", "balance"]
Resume = Literal["auto", "seek", "replay"]
Timeout = float | EllipsisType | None  # `...` is the default, which limits only the wait for workers.


class Default(str):
    """A default that gives way where the same value, if the user had passed it, would be refused."""


BALANCE = cast(UnevenRanks, Default("balance"))


class Probe(Protocol):
    """What `profile` gives a loader, to time each of its processes."""

    def attach(self, executor: Any, process: str) -> None:
        """Time the stages of an executor that has not started."""

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Time a part of the channel."""

    def timed_in_pool(self, node: Any, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Time a function that a node calls in threads."""


@dataclass(frozen=True)
class Options:
    """The arguments of `SafeDataLoader2` that have the same names. None is part of the fingerprint."""

    timeout: Timeout = ...
    max_restarts: int = 0
    uneven_ranks: UnevenRanks = BALANCE
    optimize: bool = True
    resume: Resume = "auto"
    process_group: Any = None
    max_skipped: int = 0
    retries: int = 0
    epoch_length: int | None = None
    num_streams: int | None = None
    track_origins: bool = False
    checks: Checks = field(default_factory=Checks)  # From `strictness` and `rules`.
    # Counts the loaders that this process has made.
    serial: int = field(default_factory=itertools.count().__next__, compare=False)
    is_only_stream: bool = False  # No other worker or rank runs the pipeline.
    shares_process: bool = False  # The stream takes turns with others, or with the script.
    probe: Probe | None = None  # No argument: only `profile` sets it.
