"""The main process's record of one pass of the workers. It is all that a replacement needs to catch up."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from safeloader.channel.messages import Begin, LeftOut
from safeloader.execution.marks import Bookmark, Leaving
from safeloader.execution.progress import MarkLog
from safeloader.execution.runner import Reseeding
from safeloader.execution.skips import Skip
from safeloader.workers import order
from safeloader.workers.process import ChildProcess


@dataclass(frozen=True)
class EpochOrders:
    """What the loader adds to the seeds that upstream's service passes on."""

    label: int = 0
    bookmarks: Sequence[Bookmark] = ()  # For each worker, and then for the dispatcher.
    reseeding: Reseeding | None = None
    # How many merged items have been delivered, if that can be told.
    delivered: Callable[[], int | None] = lambda: None
    # Counts a skip, given the worker's number, the error and the merged items before it.
    on_skip: Callable[[int, Skip, BaseException, int], object] = lambda *_: None
    on_warning: Callable[[str], object] = lambda text: None


@dataclass(eq=False)
class Lane:
    """One child's part in a pass."""

    begin: Begin
    marks: MarkLog
    skips: list[Skip]  # Those that have been counted.
    uncounted: deque[LeftOut] = field(default_factory=deque)  # They come before items yet to be delivered.
    unpacked: deque[object] = field(default_factory=deque)
    taken: int = 0  # Items skipped, or unpacked for the merge.
    ended: bool = False
    leaving: Leaving | None = None

    @property
    def merged(self) -> int:
        return self.taken - len(self.unpacked)

    def begin_again(self) -> Begin:
        """For a replacement, which goes on after the items that were taken."""
        for _ in range(sum(each.skip.before_item >= self.taken for each in self.uncounted)):
            self.uncounted.pop()
        skips = (*self.skips, *(each.skip for each in self.uncounted))
        mark = self.marks.before(self.taken, self.ended)
        return self.begin._replace(bookmark=Bookmark(mark, skips, in_mid_epoch=self.leaving is None))


@dataclass(eq=False)
class Pass:
    """One reading of the pipeline. An epoch has several if a stage in the main process cycles over it."""

    number: int
    lanes: dict[ChildProcess, Lane]
    workers: list[Lane]
    was_read: bool = False
    going: bool = False
    abandoned: bool = False
    is_over: bool = False  # Its epoch has been left.
    carried: str | None = None
    was_replayed_in_vain: bool = False

    @property
    def remembers(self) -> bool:
        return any(lane.marks.remembers for lane in self.lanes.values())

    def shares(self, delivered: int | None) -> list[int]:
        """How many of the delivered items each worker supplied."""
        if delivered is None:
            return [lane.merged for lane in self.workers]
        return order.shares(delivered, [lane.taken if lane.ended else math.inf for lane in self.workers])
