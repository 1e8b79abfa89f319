"""A mark says where one stream was between two items. It holds positions, and never a sample.

This module has marks, what goes with them, and the logs that keep them. docs/state-format.md has the schema.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

from safeloader import rng
from safeloader.engine import declared
from safeloader.engine.node import Counted, Node, Record, State, Wrapper
from safeloader.engine.skips import Skip

MOST_MARKS = 8  # A longer log is worth looking through for marks to forget.
MAIN_STREAM = 0  # Worker `n` has the stream `n + 1`, and the dispatcher the last one.
_MOST_NAMED = 32  # For a stream. Earlier files are known only by the checksums.
_LEAST_NAMED = 2  # For a node.
_COUNT = attrgetter("count")

# A node's key, the file's number in the epoch, what identifies the file, and the checksums up to it.
File = tuple[int, int, Any, tuple[int, int]]
# A stream's count, how far each stage had read then, and what the taps had seen, as in `Mark.samples`.
# They are cheaper than a mark, and show a resume other samples between the mark and the saved position.
Counters = tuple[int, Counted, bytes]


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
    """The part of a mark that only its own stream reads."""

    start: dict[int, State]  # Of each stage, as the epoch began.
    evidence: dict[int, Any]
    position: Record | None  # The last stage's. None if the stream has to be replayed.
    generators: rng.SavedStates  # The global ones that had moved since the epoch began.

    def to_bytes(self) -> bytes:
        return declared.dumps(self._asdict())

    @classmethod
    def from_bytes(cls, data: bytes) -> Body:
        return cls(**declared.loads(data))


class Bookmark(NamedTuple):
    """All that is known about a stream that is being resumed or restarted."""

    mark: Mark | None = None
    skips: tuple[Skip, ...] = ()
    in_mid_epoch: bool = True  # Otherwise the epoch is read only for what it leaves to the next.
    # For each change of the weights of a `mix`: the stream's count then, and the weights that it had before.
    earlier_weights: tuple[tuple[int, Any], ...] = ()


class Leaving(NamedTuple):
    """How an epoch ended for one stream."""

    taken: int  # Its items that were delivered.
    finished: bool = False  # The epoch ran to its end, though this stream may not have.
    surplus: bool = False  # It may have been cut short because another rank ran out.
    failed: bool = False  # Reading on could meet the same fault again.
    # The pipeline remembers something, if not here then in another process, or not until the next few items.
    must_read_on: bool = False
    scale: int = 1  # For the dispatcher, how many of its items give each worker one.


class Opened(NamedTuple):
    count: int  # type: ignore[assignment]  # The stream's items before it.
    file: File


class FileLog:
    """One stream's files, from the last few before the item that a state may still be saved at."""

    def __init__(self, saved: Iterable[File]) -> None:
        self._by_node: dict[int, list[Opened]] = {}
        self._lock = threading.Lock()
        for file in saved:
            self.add(Opened(0, file))

    def add(self, opened: Opened) -> None:
        key, number = opened.file[:2]
        with self._lock:
            log = self._by_node.setdefault(key, [])
            if log and number <= log[-1].file[1]:  # A resume or a restart opens some of them again.
                return
            count = max(opened.count, log[-1].count) if log else opened.count
            log.append(Opened(count, opened.file))
            if len(log) > _MOST_NAMED and log[-_MOST_NAMED - 1].count == count:
                del log[-_MOST_NAMED - 1]  # No state can end between two files of the same count.

    def before(self, count: float) -> tuple[File, ...]:
        """The last ones that the first `count` items depend on."""
        found: list[Opened] = []
        with self._lock:
            for log in self._by_node.values():
                end, most = bisect_left(log, count, key=_COUNT), _MOST_NAMED // len(self._by_node)
                found += log[max(end - max(most, _LEAST_NAMED), 0) : end]
        return tuple([each.file for each in found])

    def forget_before(self, count: float) -> None:
        with self._lock:
            for log in self._by_node.values():
                del log[: max(bisect_left(log, count, key=_COUNT) - _MOST_NAMED, 0)]


class MarkLog:
    """One stream's marks, files and counters, from the last that a state may still need."""

    def __init__(self, first: Mark | None = None) -> None:
        self._marks = [first] if first else []
        self.remembers = bool(first and first.remembers)
        self.files = FileLog(first.files if first else ())
        self._counters = [first.counters] if first and first.counters else []

    def __len__(self) -> int:
        return len(self._marks)

    @property
    def last(self) -> Mark | None:
        return self._marks[-1] if self._marks else None

    def add(self, mark: Mark) -> None:
        """It replaces an earlier mark at the same place, as a resume or a restart makes them again."""
        self.remembers |= mark.remembers
        others = (each for each in self._marks if (each.count, each.ended) != (mark.count, mark.ended))
        self._marks = sorted([*others, mark], key=lambda each: (each.count, each.ended))

    def add_counters(self, counters: Counters) -> None:
        if not self._counters or counters[0] > self._counters[-1][0]:
            self._counters.append(counters)

    def before(self, count: float, used: float, ended: bool = False) -> Mark | None:
        """The mark from which to resume after `count` items. It leaves one item for the resume to check.

        It comes with the last files and counters of the stream's first `used` items.
        """
        marks = self._marks
        usable = (each for each in reversed(marks) if (ended if each.ended else each.count < count))
        found = next(usable, marks[0] if marks else None)
        counters = next((each for each in reversed(self._counters) if each[0] <= used), None)
        files = self.files.before(used)
        return found and found._replace(remembers=self.remembers, files=files, counters=counters)

    def forget_before(self, count: float, *, keep_first: bool = False) -> None:
        marks = self._marks
        needed = max(sum(each.count < count and not each.ended for each in marks) - 1, int(keep_first))
        self._marks = marks[: int(keep_first)] + marks[needed:]
        self.files.forget_before(count)
        self._counters = self._counters[max(sum(each[0] <= count for each in self._counters) - 1, 0) :]


def counting_nodes(last: Node) -> list[Node]:
    """Those that count, among `last` and the nodes before it that run in its thread."""
    found, pending = {}, [last]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = type(node).counted is not Node.counted and not isinstance(node, Wrapper)
            pending += [] if node.stage.spec.reads_in_thread else node.inputs
    return [node for node, counts in found.items() if counts]


def counted_by(nodes: Iterable[Node], *, with_replayed: bool = False) -> Counted:
    reading = [node for node in nodes if (node.seeks or with_replayed) and node.is_suspended]
    return tuple([pair for node in reading for pair in node.counted()])


def counters_differ(saved: Counters | None, now: Counters | None) -> bool:
    """A node that a seek has positioned has no counter until it is read again."""
    if saved is None or now is None or saved[0] != now[0]:
        return False
    known = dict(saved[1])
    return any(known.get(key, counter) != counter for key, counter in now[1])
