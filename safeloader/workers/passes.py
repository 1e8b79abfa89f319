"""The main process's record of one pass of the workers. It is all that a replacement needs to catch up."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from safeloader.channel.failures import rebuild
from safeloader.channel.messages import Begin, LeftOut, Noted
from safeloader.engine.marks import MOST_MARKS, Bookmark, Leaving, Mark, MarkLog
from safeloader.engine.origins import Mixed, SourceLog
from safeloader.engine.runner import Reseeding
from safeloader.engine.skips import Skip
from safeloader.engine.taps import Peers, Sampled
from safeloader.workers.process import Child


def shares(count: int, lengths: Sequence[float]) -> list[int]:
    """How many of the first `count` merged items each worker supplied. A length may be infinite.

    The merge takes one item from each worker in turn, and passes over those that have finished.
    """
    rounds, rest = divmod(count, len(lengths))
    if min(lengths) > rounds:
        return [rounds + (worker < rest) for worker in range(len(lengths))]
    low, high = 0, count
    while low < high:  # The number of complete rounds.
        middle = (low + high + 1) // 2
        if sum(min(length, middle) for length in lengths) <= count:
            low = middle
        else:
            high = middle - 1
    taken = [int(min(length, low)) for length in lengths]
    unfinished = [worker for worker, length in enumerate(lengths) if length > low]
    for worker in unfinished[: count - sum(taken)]:
        taken[worker] += 1
    return taken


def turn_order(taken: Sequence[int]) -> list[int]:
    """The workers, from the one whose turn it is after they have supplied `taken`."""
    return sorted(range(len(taken)), key=taken.__getitem__)


class Merged(NamedTuple):
    """How far the workers' items had been read at some moment."""

    pass_number: int
    items: int


NOTHING_MERGED = Merged(-1, 0)  # Before every pass.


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
    # Where the workers would be left if the epoch ended now.
    leaving_at: Callable[[], Merged] = lambda: NOTHING_MERGED
    peers: Callable[[int], Peers | None] = lambda child: None
    on_sampled: Callable[[int, Sampled], object] = lambda child, sampled: None


@dataclass(eq=False)
class Lane:
    """One child's part in a pass."""

    begin: Begin
    marks: MarkLog
    skips: list[Skip]  # Those that have been counted.
    is_fed: bool  # By the dispatcher.
    uncounted: deque[LeftOut] = field(default_factory=deque)  # They come before items yet to be delivered.
    sources: SourceLog = field(default_factory=SourceLog)
    unpacked: deque[object] = field(default_factory=deque)
    taken: int = 0  # Items skipped, or unpacked for the merge.
    ended: bool = False
    leaving: Leaving | None = None

    @property
    def merged(self) -> int:
        return self.taken - len(self.unpacked)

    def note(self, message: Noted) -> None:
        for opened in message.files:
            self.marks.files.add(opened)
        for counters in message.counters:
            self.marks.add_counters(counters)

    def mark_before(self, count: int, used: int, ended: bool) -> Mark | None:
        # The dispatcher may remember something, so a stream that it feeds is never taken straight to its end.
        return self.marks.before(count, used, ended and not self.is_fed)

    def begin_again(self, mark: Mark | None) -> Begin:
        """For a replacement, which goes on after the items that were taken."""
        for _ in range(sum(each.skip.before_item >= self.taken for each in self.uncounted)):
            self.uncounted.pop()
        skips = (*self.skips, *(each.skip for each in self.uncounted))
        bookmark = self.begin.bookmark._replace(mark=mark, skips=skips, in_mid_epoch=self.leaving is None)
        return self.begin._replace(bookmark=bookmark)


@dataclass(eq=False)
class WorkerPass:
    """One reading of the pipeline. An epoch has several if a stage in the main process cycles over it."""

    number: int
    lanes: dict[Child, Lane]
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
        return shares(delivered, [lane.taken if lane.ended else math.inf for lane in self.workers])

    def delivered_by(self, lane: Lane, leaving_at: Merged) -> int:
        """How many of a worker's items will count as delivered, however the epoch ends."""
        if self.is_over or self.number < leaving_at.pass_number:
            return lane.merged
        if self.number > leaving_at.pass_number:
            return 0
        return self.shares(leaving_at.items)[self.workers.index(lane)]

    def marks(self, delivered: int | None) -> list[Mark | None]:
        """Each child's mark for a state. Without `delivered`, the epoch will be read from its start."""
        # A state's `delivered` may be lowered by one, for a framework that reads one item ahead.
        lower = self.shares(max((delivered or 0) - 1, 0))
        marks = [
            lane.mark_before(count, share, lane.ended and lane.taken == share and delivered is not None)
            for lane, count, share in zip(self.workers, lower, self.shares(delivered), strict=True)
        ]
        return [*marks, *(lane.marks.before(0, math.inf) for lane in list(self.lanes.values())[len(marks) :])]

    def begin_again(self, child: Child, delivered: int | None) -> Begin:
        lane = self.lanes[child]
        if self.is_over or not lane.marks.remembers:
            return lane.begin_again(lane.mark_before(lane.taken, lane.taken, lane.ended))
        # A break can yet take its stages back to any item that has not been delivered.
        return lane.begin_again(self.marks(delivered)[list(self.lanes).index(child)])

    def add_mark(self, lane: Lane, mark: Mark, delivered: Callable[[], int | None]) -> None:
        """Also forgets the marks that nothing can need any more."""
        lane.marks.add(mark)
        if len(lane.marks) <= MOST_MARKS:
            return
        count = delivered() if lane in self.workers else None
        if count is None:  # A state will need the first mark, and a restart at most the last.
            lane.marks.forget_before(lane.merged if lane in self.workers else math.inf, keep_first=True)
        else:
            lane.marks.forget_before(self.shares(max(count - 1, 0))[self.workers.index(lane)])

    def add_mixed(self, lane: Lane, news: Sequence[Mixed], delivered: int | None) -> None:
        lane.sources.extend(news)
        lane.sources.advance(self.shares(delivered)[self.workers.index(lane)])

    def count_skips(self, lane: Lane, up_to: float, orders: EpochOrders) -> None:
        while lane.uncounted and lane.uncounted[0].skip.before_item <= up_to:
            _, skip, failure = lane.uncounted.popleft()
            merged = sum(each.merged for each in self.workers)
            orders.on_skip(self.workers.index(lane), skip, rebuild(failure), merged)
            lane.skips.append(skip)

    def plan_leaving(self, delivered: int | None, leaving: Leaving) -> None:
        """Take each lane back to its share of the delivered items."""
        shares = self.shares(delivered)
        leaving = leaving._replace(must_read_on=leaving.must_read_on or self.remembers)
        for lane, share in zip(self.lanes.values(), [*shares, sum(shares)], strict=False):
            lane.leaving = leaving._replace(taken=share)
            lane.marks.forget_before(share)
            lane.taken, lane.ended = share, lane.ended and lane.taken == share
            lane.unpacked.clear()
