"""The items of one process in one epoch. It counts them, makes marks between them, and goes to a mark."""

from __future__ import annotations

import contextlib
import math
import pickle
import zlib
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import Any, Protocol

from safeloader.errors import StateError
from safeloader.execution.digests import quick_digest
from safeloader.execution.executor import Executor
from safeloader.execution.marks import Body, Bookmark, Leaving, Mark
from safeloader.execution.node import ENDED, Busy, CannotSeek
from safeloader.execution.nodes.own_code import OwnCode
from safeloader.execution.skips import Skip
from safeloader.execution.state import draws, plain_data
from safeloader.execution.state.cross_epoch import CrossEpochState
from safeloader.interruptions import ignoring_failure, raise_if_from_handler
from safeloader.storage.notes import explain

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.02, 0.5
_INTERVAL_IN_COSTS, _LEAST_INTERVAL_IN_COSTS = 200, 40
_EARLY_MARKS = (16, 256)  # Whatever the time, so that a short epoch has some too.
_EARLY_UPDATES = 32
_DIGESTS = 4
_DIGEST_SECONDS = 0.0005
_CHECKPOINT_WAIT = 0.05
_REPORT_SECONDS = 0.05
SLOW_SECONDS = 10
OTHER_ITEMS = (
    "The resumed pipeline does not give the items that the saved run gave, so the rest of this epoch may "
    "repeat or lose samples. The data or a function has changed, or a stage draws random numbers that the "
    "loader does not seed. If only an augmentation differs, no sample is affected."
)


class Listener(Protocol):
    """Takes a stream's news to the loader."""

    def marked(self, mark: Mark) -> None: ...
    def skipped(self, skip: Skip, error: Exception) -> None: ...
    def progressed(self, count: int) -> None: ...
    def warn(self, message: str) -> None: ...


class Stream:
    """One is made for each epoch, once the graph has been seeded."""

    def __init__(
        self,
        new_executor: Callable[[], Executor],
        state: CrossEpochState,
        listener: Listener,
        bookmark: Bookmark,
        *,
        in_main_process: bool,
    ) -> None:
        self.count = 0
        self.ended = self.was_cut = False
        self.source: Iterator[Any] | None = None
        self._new_executor, self._state, self._listener = new_executor, state, listener
        self._bookmark = bookmark
        self._in_main_process = in_main_process
        self._body = bookmark.mark and Body(*plain_data.loads(bookmark.mark.body))
        self._items: Generator[Any, Any, None] | None = None
        self._is_first_pass = True
        self._delivered_before: float = 0  # Items that a resume is passing over.
        self._next_count: float = 0
        self._due = self._waiting_since = 0.0
        self._unsent: Mark | None = None  # It waits for the digests of the items after it.
        self._sent: Mark | None = None
        self._updates, self._update_due = 0, 0.0
        self._slow_because = bookmark.mark and bookmark.mark.slow_because
        self._seek_failure: str | None = None  # Later marks pass it on, since theirs would fail alike.
        self._replay_began = self._reported = 0.0
        self._use(new_executor())
        self._start: dict[int, Any] = {}

    def load_start(self) -> None:
        """Give the stages what they kept as the saved epoch began."""
        if self._body:
            self.executor.load_kept(self._body.start)
            self._state.after_loading()

    def first_mark(self) -> Mark:
        self._start = {}
        for node in self.executor.all_nodes:
            with contextlib.suppress(CannotSeek):
                if (kept := node.all_kept()) is not None:
                    self._start[node.key] = kept
        return self._mark(seeks=False)

    def items(self) -> Iterator[Any]:
        if self._items is None:
            self._items = self._read()
        return self._items

    def own_iterator(self) -> Any:
        if not self.executor.optimizes:
            return self.source or self._open()
        node = self.executor.inner_node(self.executor.graph.output)
        return node.own_iterator() if isinstance(node, OwnCode) else None

    def read_again(self, count: int) -> None:
        """Begin a further pass in the same epoch, whose first item follows `count` others."""
        self._close_pass()
        self.count, self.ended, self._is_first_pass = count, False, False
        self._bookmark, self._body = Bookmark(), None

    def skip_to(self, target: float) -> int:
        """Pass over the items before number `target`. Returns how many there were."""
        self._delivered_before, self._replay_began = target, monotonic()
        try:
            if self.source is None and self._body:
                self._go_to_mark(target)
            if not self._replay(target):
                self._listener.warn(OTHER_ITEMS)
                self._bookmark = self._bookmark._replace(mark=None)
                self._replay(target)
            count, mark = self.count, self._bookmark.mark
            # A stage may do something after its last item, as a cache does.
            if mark and mark.ended and mark.count == count and next(self.items(), _END) is not _END:
                self._listener.warn(OTHER_ITEMS)
        finally:
            self._delivered_before = 0
        return count

    def first_draws(self) -> tuple[tuple[str, bytes], ...]:
        """As the epoch began, those global generators that have moved since."""
        first = self.executor.first_draws
        moved = draws.changed(first, draws.current()) if self.source is not None or self.count else {}
        return tuple(moved.items())

    def counters(self) -> tuple[int, int] | None:
        """The count, and a digest of how far each stage has read. None unless draws may decide that."""
        executor = self.executor
        if not executor.has_drawn or not executor.output.seeks or executor.threads_before(executor.output):
            return None
        nodes = (node for node in executor.all_nodes if node.is_suspended and node.key >= 0)
        return self.count, zlib.crc32(repr([node.counter() for node in nodes]).encode())

    def leave(self, leaving: Leaving | None, seconds: float | None = None) -> str | None:
        """End the epoch. Returns the name of something that it leaves and that no mark can hold.

        `leaving` is None if nobody has read ahead.
        """
        self.was_cut = not self.ended
        try:
            if leaving:
                self.was_cut = self._state.settle(leaving, self._read_up_to)
        finally:
            self.close(seconds)
        if self.was_cut and (leaving or self.count):
            self._state.reseed_threaded()
        return self._carried()[1]

    def close(self, seconds: float | None = None) -> None:
        self._close_pass()
        self.executor.release(seconds)

    def _use(self, executor: Executor) -> None:
        self.executor = executor
        executor.skips.repeat(self._bookmark.skips)
        executor.skips.report = self._report_skip
        executor.on_progress = self._report_progress
        executor.warn = self._listener.warn
        executor.is_resuming = lambda: self.count < self._delivered_before
        executor.bind()

    def _close_pass(self) -> None:
        items, self._items, self.source = self._items, None, None
        # The pass is over for its reader, who has no use for an error from its clean-up.
        with ignoring_failure():
            if items is not None:
                items.close()

    def _open(self) -> Iterator[Any]:
        if self._is_first_pass:
            self.executor.first_draws = draws.current()
            self._unsent = self._mark(seeks=False)
        self.source = self.executor.open()
        return self.source

    def _read(self) -> Generator[Any, Any, None]:
        if self.source is not None:
            self._state.look()  # A seek may have loaded states that the next epoch depends on.
        source = self._open() if self.source is None else self.source
        self._due = monotonic() + _SHORTEST_INTERVAL
        self._next_count, executor = self.count + 1, self.executor
        for item in source:
            self.count += 1
            if self._unsent:
                self._add_digest(self._unsent, item)
            if executor.has_new_evidence:
                self._update_evidence()
            yield item
            if self.count >= self._next_count or monotonic() > self._due:
                self._between_items()
        self.ended = True
        self._listener.marked(self._mark(seeks=True))

    def _read_up_to(self, count: float) -> tuple[int, bool]:
        if self.count < count and not self.ended:
            self.executor.skips.report = lambda skip, error: None
            with ignoring_failure():  # The next epoch will meet it, if it is still there.
                any(self.count >= count for _ in self.items())
        return self.count, self.ended

    def _between_items(self) -> None:
        started, count, executor = monotonic(), self.count, self.executor
        is_early = count in _EARLY_MARKS
        if (is_early or started > self._due) and not self._waits_for_checkpoints(started, is_early):
            with contextlib.suppress(Busy):
                self._unsent = self._mark(seeks=True)
            now = monotonic()
            interval = _INTERVAL_IN_COSTS * (now - (self._waiting_since or started))
            interval = min(max(interval, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
            self._due = now + max(interval, _LEAST_INTERVAL_IN_COSTS * (now - started))
            self._waiting_since, executor.wants_checkpoints = 0.0, False
        self._state.save_at(count)
        self._next_count = min(
            next((each for each in _EARLY_MARKS if each > count), math.inf), self._state.next_saving(count)
        )

    def _waits_for_checkpoints(self, now: float, is_early: bool) -> bool:
        """With draws before and after a stage like flatmap, its checkpoint has to be of its current item."""
        executor = self.executor
        if not executor.has_drawn or is_early or all(node.follows_checkpoint for node in executor.expanding):
            return False
        self._waiting_since, executor.wants_checkpoints = self._waiting_since or now, True
        return now < self._waiting_since + _CHECKPOINT_WAIT

    def _add_digest(self, mark: Mark, item: Any) -> None:
        if self.count == 1:
            self._warn_of_unsaved_states()
            # Should the process die, this may be all that is known of its stages.
            remembers, carried = self._carried()
            mark = mark._replace(remembers=mark.remembers or remembers, carried=carried)
        started = monotonic()
        self._unsent = mark = mark._replace(digests=(*mark.digests, quick_digest(item)))
        is_last = len(mark.digests) == _DIGESTS or monotonic() - started > _DIGEST_SECONDS / _DIGESTS
        if is_last:
            self._unsent = None
        if is_last or len(mark.digests) == 1:  # The first at once, so that it arrives before its item.
            self._sent = mark
            self._listener.marked(mark)

    def _warn_of_unsaved_states(self) -> None:
        for node in self.executor.all_nodes:
            try:
                if node.declared and node.seeks and not self.executor.threads_before(self.executor.output):
                    node.declared.dump()
            except CannotSeek as problem:
                self._listener.warn(
                    f"{problem}. A resume will read the epoch again instead. Return plain data, and only "
                    "what the stage holds itself: the loader positions its inputs."
                )

    def _update_evidence(self) -> None:
        """Add the files that were opened since the last mark to it, before their items are delivered."""
        started = monotonic()
        if self._sent is None or not self._is_first_pass or started < self._update_due:
            return
        self.executor.has_new_evidence = False
        body = Body(*plain_data.loads(self._sent.body))._replace(evidence=self.executor.evidence())
        self._sent = self._sent._replace(body=plain_data.dumps(tuple(body)))
        self._unsent = self._unsent and self._unsent._replace(body=self._sent.body)
        self._listener.marked(self._sent)
        self._updates += 1
        if self._updates > _EARLY_UPDATES:
            self._update_due = started + _INTERVAL_IN_COSTS * (monotonic() - started)

    def _carried(self) -> tuple[bool, str | None]:
        watches = self._state.look()
        return bool(watches), next(filter(None, map(self.executor.carried_by, watches)), None)

    def _mark(self, *, seeks: bool) -> Mark:
        executor, position = self.executor, None
        executor.slow_because = self._seek_failure
        with executor.threads_paused(executor.output):
            remembers, carried = self._carried() if self.count or self.ended else (False, None)
            if seeks and self._is_first_pass and (executor.output.seeks or (self.ended and not carried)):
                try:
                    position = executor.output.save_idle(ENDED) if self.ended else executor.output.save()
                except Busy:
                    raise
                except (CannotSeek, RecursionError) as problem:
                    executor.slow_because = str(problem)
            moved = executor.drawn()
            evidence = executor.evidence()
        body = Body(self._start, evidence, executor.shape, position, moved)
        try:
            data = plain_data.dumps(tuple(body))
        except (RecursionError, pickle.PicklingError) as problem:
            data, executor.slow_because = plain_data.dumps(tuple(body._replace(position=None))), str(problem)
        remembers |= any(node.declared or node.declares_all for node in executor.all_nodes)
        return Mark(self.count, data, (), self.ended, remembers, carried, executor.slow_because)

    def _go_to_mark(self, target: float) -> None:
        """Seek if that works. Otherwise the stream is left at its start."""
        mark, body, executor = self._bookmark.mark, self._body, self.executor
        if mark is None or body is None:
            return
        if self._bookmark.in_mid_epoch and not mark.ended:
            executor.check(body.evidence)
        draws.restore(dict(mark.first_draws))
        first = executor.first_draws = draws.current()
        reachable = mark.count < target or (mark.ended and mark.count == target)
        may_seek = executor.output.seeks or mark.ended
        if (
            body.position is None
            or not reachable
            or not may_seek
            or (body.shape != executor.shape and not mark.ended)
        ):
            return
        try:
            if self._seek(mark, body, target):
                return
            self._slow_because = (
                "its stages gave other items after a seek. Check what their state_dict() holds"
            )
        except StateError:
            raise
        except Exception as error:
            raise_if_from_handler(error)
            self._slow_because = str(error) if isinstance(error, CannotSeek) else f"a seek raised {error!r}"
        self._abandon_seek(first)

    def _abandon_seek(self, first: draws.States) -> None:
        mark, body = self._bookmark.mark, self._body
        assert mark is not None
        assert body is not None
        self._seek_failure = self._slow_because
        self.close()
        self._state.back_to_start()
        draws.restore(first)
        self.count, self.ended, self._unsent = 0, False, None
        self._use(self._new_executor())
        self.executor.first_draws = first
        self.executor.check(body.evidence if self._bookmark.in_mid_epoch and not mark.ended else {})
        self.executor.load_kept(self._start)

    def _seek(self, mark: Mark, body: Body, target: float) -> bool:
        executor = self.executor
        executor.has_drawn, executor.is_seeking = bool(body.generators), True
        try:
            executor.output.restore(body.position)
        finally:
            executor.is_seeking = False
        draws.restore(executor.first_draws | body.generators)
        self.count, self.source = mark.count, iter(()) if mark.ended else executor.open()
        if mark.ended:
            executor.output.forget_pass()
        self._sent = mark
        checked = min(target, mark.count + len(mark.digests))
        return self._replay(checked) and self.count == checked

    def _replay(self, target: float) -> bool:
        """False as soon as an item differs from the saved run's."""
        mark, body, items = self._bookmark.mark, self._body, self.items()
        first, digests = (mark.count, mark.digests) if mark else (-1, ())
        while self.count < target:
            if self.count == first and self._in_main_process and body:
                draws.restore(body.generators)  # The script may have drawn between the earlier items.
            item = next(items, _END)
            if item is _END:
                break
            if 0 <= (index := self.count - 1 - first) < len(digests) and quick_digest(item) != digests[index]:
                return False
            self._report_progress(self.count, target, replaying=not first or self.count <= first or not mark)
        return True

    def _report_progress(self, done: int, total: float, replaying: bool = False) -> None:
        now = monotonic()
        if now < self._reported + _REPORT_SECONDS:
            return
        self._reported, elapsed = now, now - self._replay_began
        self._listener.progressed(self.count)
        expected = elapsed * total / done if total < math.inf else elapsed
        if elapsed > 1 and expected > SLOW_SECONDS and (replaying or self._slow_because):
            self._replay_began = math.inf  # It is said once.
            self._listener.warn(
                f"This resume reads the epoch again up to the saved position, which will take about "
                f"{expected:.0f} seconds{f', because {self._slow_because}' if self._slow_because else ''}. "
                "`safeloader rule slow-resume` says how to make it seek."
            )

    def _report_skip(self, skip: Skip, error: Exception) -> None:
        if self.count < self._delivered_before:
            explain(error, "max_skipped did not skip it, because the saved run had delivered this sample")
            raise error
        self._listener.skipped(skip._replace(before_item=self.count), error)


_END = object()
