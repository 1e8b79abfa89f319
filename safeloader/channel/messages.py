"""What the processes say to each other.

Each reading of the pipeline is a numbered pass. Messages carry its number, so that the remains of an
abandoned pass are never taken for the next one's.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from safeloader.channel.failures import Failure
from safeloader.execution.mixtures import Position


# To a worker or the dispatcher.
class Begin(NamedTuple):
    number: int
    seeds: Any  # None for a further pass within an epoch, which is not seeded again.
    iter_reset_fn: bytes | None
    mixture_seed: str | None = None  # For a replacement: what `Reseed` gave the process that it replaces.


class Reseed(NamedTuple):
    mixture_seed: str


class Skip(NamedTuple):
    total: float  # Counted from the start of the pass, so that asking twice does no harm.


class Go(NamedTuple):
    number: int
    repeat: int = 0  # How often this worker has read the dispatcher's branch to its end in this pass.


class Leave(NamedTuple):
    """A worker needs no more from the dispatcher."""

    number: int


class Taken(NamedTuple):
    number: int
    chunks: int
    released_segments: list[tuple[int, bool]]  # And whether each may be written again.


class Control(NamedTuple):
    action: str  # "pause", "resume" or "limit"
    function: bytes | None
    arguments: tuple[Any, ...]


class Stop(NamedTuple):
    pass


# From a worker or the dispatcher.
class Booted(NamedTuple):
    pass


class Done(NamedTuple):
    """The answer to `Begin`, `Reseed` and `Control`."""

    number: int
    failure: Failure | None
    mixtures: tuple[Position, ...] = ()


class Skipped(NamedTuple):
    number: int
    total: int
    final: bool


class Carried(NamedTuple):
    """The pass changed something that the next epoch will see."""

    number: int
    what: str
    ended: bool


class Chunk(NamedTuple):
    """Pickled items, followed by the large buffers of the last one."""

    number: int
    items: int
    parts: list[Any]  # The bytes themselves, or their sizes if they lie in `segment`.
    segment: int | None
    new_segment_size: int  # Not 0 if the segment's descriptor comes with this message.
    retired_segments: list[int]


class End(NamedTuple):
    number: int
    failure: Failure | None = None
