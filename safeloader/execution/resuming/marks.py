"""A mark says where one process's stream was between two items. It holds positions, and never a sample."""

from __future__ import annotations

from typing import Any, NamedTuple

from safeloader.execution.resuming.counters import Counters
from safeloader.execution.resuming.file_log import File
from safeloader.execution.skips import Skip
from safeloader.execution.state import draws


class Mark(NamedTuple):
    count: int  # type: ignore[assignment]  # Items before it.
    body: bytes  # A `Body`, as plain data.
    digests: tuple[int, ...] = ()  # Of the items that came next.
    ended: bool = False  # No item came next.
    remembers: bool = False  # The next epoch depends on this one.
    carried: str | None = None  # Something that it depends on and that no mark can hold.
    slow_because: str | None = None
    # In the main process, whose global generators no seed brings back: their states as the epoch began.
    first_draws: tuple[tuple[str, bytes], ...] = ()
    # The last files and counters before the saved position, which may be far past the mark.
    files: tuple[File, ...] = ()
    counters: Counters | None = None
    samples: bytes = b""  # What the taps had seen after the last of `digests`, as plain data.


class Body(NamedTuple):
    start: dict[int, Any]  # What the nodes kept as the epoch began.
    evidence: dict[int, Any]
    shape: int
    position: Any  # The output node's; None if the stream has to be replayed.
    generators: draws.States  # Those that had moved since the epoch began.


class Bookmark(NamedTuple):
    """All that is known about a stream that is being resumed or restarted."""

    mark: Mark | None = None
    skips: tuple[Skip, ...] = ()
    in_mid_epoch: bool = True  # Otherwise the epoch is read only for what it leaves to the next.


class Leaving(NamedTuple):
    """How an epoch ended for one stream."""

    taken: int  # Its items that were delivered.
    finished: bool = False  # The epoch ran to its end, though this stream may not have.
    surplus: bool = False  # It may have been cut short because another rank ran out.
    failed: bool = False  # Reading on could meet the same fault again.
    # The pipeline remembers something, if not here then in another process, or not until the next few items.
    must_read_on: bool = False
    scale: int = 1  # For the dispatcher, how many of its items give each worker one.
