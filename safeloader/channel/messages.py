"""What the processes say to each other.

Each reading of the pipeline is a numbered pass. Messages carry its number, so that the remains of an
abandoned pass are never taken for the next one's. Between the main process and a child, each message but
`Stop` and `Booted` travels in a pair with the number of the stream that it is about.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from safeloader.channel.failures import Failure
from safeloader.engine import skips
from safeloader.engine.marks import Bookmark, Counters, Leaving, Mark, Opened
from safeloader.engine.origins import Mixed
from safeloader.engine.runner import Reseeding
from safeloader.engine.taps import Peers, Sampled


# To a worker or the dispatcher.
class Begin(NamedTuple):
    """Seed the graph and get ready for a pass. `Done` brings a `Started`."""

    number: int
    seeds: Any  # None for a further pass within an epoch, which is not seeded again.
    iter_reset_fn: bytes | None = None
    epoch: int = 0
    bookmark: Bookmark = Bookmark()
    reseeding: Reseeding | None = None
    peers: Peers | None = None


class Reseed(NamedTuple):
    """`Done` brings a new `Started`."""

    reseeding: Reseeding


class Settle(NamedTuple):
    """End the epoch. `Done` brings a `Settled`."""

    leaving: Leaving


class SkipTo(NamedTuple):
    """Pass over items. `Done` brings the number that there were."""

    total: float  # Counted from the start of the pass, so that asking twice does no harm.
    delivered: int  # As in `Taken`.


class Go(NamedTuple):
    number: int
    repeat: int = 0  # How often this worker has read the dispatcher's branch to its end in this pass.


class Want(NamedTuple):
    """The main process waits for this stream, so a process that runs several should turn to it."""

    number: int
    chunks: int  # That have arrived in this pass.


class Leave(NamedTuple):
    """A worker needs no more from the dispatcher."""

    number: int


class Taken(NamedTuple):
    number: int
    chunks: int
    released_segments: list[tuple[int, bool]]  # And whether each may be written again.
    delivered: int = 0  # Items that the sender will never be taken back before.
    window: int = 0  # The chunks that it may be ahead from now on, if that is more than before.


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
    """The answer to `Begin`, `Reseed`, `Settle`, `SkipTo` and `Control`."""

    number: int
    failure: Failure | None
    result: Any = None


class Settled(NamedTuple):
    carried: str | None  # Something that the epoch leaves, and that no mark can hold.
    remembers: bool  # Its stages were seen to change, if only after the point that they were left at.
    fed: int = 0  # The dispatcher's items that a worker had used for those that were delivered.
    is_estimate: bool = False  # torchdata's thread was reading them.


class Progressed(NamedTuple):
    """A `SkipTo` is under way."""

    number: int
    total: int


class Marked(NamedTuple):
    number: int
    mark: Mark


class Noted(NamedTuple):
    """What the checks need. It comes before the items that it is about."""

    number: int
    files: list[Opened]
    counters: list[Counters]
    sampled: list[Sampled]
    mixed: Sequence[Mixed] = ()


class LeftOut(NamedTuple):
    """`max_skipped` has left a sample out."""

    number: int
    skip: skips.Skip
    failure: Failure


class Warned(NamedTuple):
    number: int
    text: str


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
