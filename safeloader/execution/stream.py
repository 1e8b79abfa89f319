"""The items of one process in one epoch. It counts them, has marks made between them, and is left."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any, Protocol

from safeloader.errors import explain
from safeloader.execution.executor import Executor
from safeloader.execution.nodes.own_code import OwnCode
from safeloader.execution.resuming.counters import Counters, counted_by
from safeloader.execution.resuming.file_log import File, Opened
from safeloader.execution.resuming.marking import Marker
from safeloader.execution.resuming.marks import Bookmark, Leaving, Mark
from safeloader.execution.resuming.seeking import Seeker
from safeloader.execution.skips import Skip
from safeloader.execution.state import draws
from safeloader.execution.state.cross_epoch import CrossEpochState
from safeloader.execution.taps import Sampled
from safeloader.interruptions import ignoring_failure


class Listener(Protocol):
    """Takes a stream's news to the loader."""

    def marked(self, mark: Mark) -> None: ...
    def opened(self, opened: Opened) -> None: ...
    def counted(self) -> None:
        """The stream is between two items, where its `counters` can be noted."""

    def skipped(self, skip: Skip, error: Exception) -> None: ...
    def sampled(self, sampled: Sampled) -> None: ...

    def progressed(self, count: int) -> None: ...
    def warn(self, message: str) -> None: ...
    def delivered(self) -> float:
        """However the epoch ends, this many items of the current pass will count as delivered."""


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
        self.ended = False
        self.is_first_pass = True
        self.source: Iterator[Any] | None = None
        self.state, self.listener, self.in_main_process = state, listener, in_main_process
        self.marker, self.seeker = Marker(self), Seeker(self, bookmark)
        self._new_executor = new_executor
        self._items: Generator[Any, Any, None] | None = None
        state.savepoints.delivered = lambda: (state.savepoints.passes, listener.delivered())
        self._use(new_executor())

    def load_start(self) -> None:
        """Give the stages what they kept as the saved epoch began."""
        if body := self.seeker.body:
            self.executor.load_kept(body.start)
            self.state.after_loading()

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
        if count < self.count:
            self.state.savepoints.end_pass(self.count)
        elif self.ended and count:
            self.state.savepoints.end_reading(count)
        self.count, self.ended, self.is_first_pass = count, False, False
        self.seeker = Seeker(self, Bookmark())

    def start_again(self, first_draws: draws.States) -> None:
        """Go back to the epoch's start, after a seek that failed."""
        self.close()
        self.state.back_to_start()
        draws.restore(first_draws)
        self.count, self.ended, self.marker.unsent = 0, False, None
        self._use(self._new_executor())
        self.executor.first_draws = first_draws
        self.executor.load_kept(self.marker.start)

    def first_draws(self) -> tuple[tuple[str, bytes], ...]:
        """As the epoch began, those global generators that have moved since."""
        if self.source is None and not self.count:
            return ()
        return tuple(draws.changed(self.executor.first_draws, draws.current()).items())

    def counters(self) -> Counters | None:
        executor = self.executor
        if not executor.output.seeks:
            return None
        # An opaque stage may read its input in a thread. That risk is taken only once there are draws.
        takes_risk = executor.has_drawn and not executor.threads_before(executor.output)
        return self.count, executor.shape, counted_by(executor.counting, with_replayed=takes_risk)

    def read_up_to(self, count: float) -> tuple[int, bool]:
        """Drop items up to that count. Returns the count that it is at, and whether it has ended."""
        if self.count < count and not self.ended:
            self.executor.skips.report = lambda skip, error: None
            with ignoring_failure():  # The next epoch will meet it, if it is still there.
                any(self.count >= count for _ in self.items())
        return self.count, self.ended

    def leave(self, leaving: Leaving | None, seconds: float | None = None) -> str | None:
        """End the epoch. Returns the name of something that it leaves and that no mark can hold.

        `leaving` is None if nobody has read ahead.
        """
        was_cut = not self.ended
        try:
            if leaving:
                was_cut = self.state.settle(leaving, self.read_up_to)
            else:
                self.state.savepoints.settle_threads()
        finally:
            self.close(seconds)
        if was_cut and (leaving or self.count) and (others := self.state.reseed_threaded()):
            self.listener.warn(
                f"{others[0]} carries over to the next epoch, and torchdata's prefetching thread had run it "
                "ahead by an unknown amount. If its value follows the items, the next epoch differs from "
                "run to run, and a resume in it may repeat or lose samples. Use workers, with optimize=True."
            )
        if was_cut and self.count and self.in_main_process:
            self._warn_of_unknown_draws()
        if names := self.state.in_doubt():
            self.listener.warn(
                f"{names[0]} first changed near the item at which the epoch was left, and the stage had been "
                "read further, so its value there is not known. If it decides the items, a resume in a later "
                "epoch may repeat or lose samples. Give the stage state_dict() and load_state_dict()."
            )
        if names := self.state.unsaved():
            self.listener.warn(
                f"{names[0]} carries over to the next epoch, and could not be put back to the item at which "
                "this one was left: it holds too much that changes in place, or had been read too far ahead. "
                "The next epoch can differ from run to run, and a resume in it may repeat or lose samples. "
                "Clear it at the start of __iter__."
            )
        return self.marker.carried()[1]

    def close(self, seconds: float | None = None) -> None:
        self._close_pass()
        self.executor.release(seconds)

    def _use(self, executor: Executor) -> None:
        self.executor = executor
        executor.skips.repeat(self.seeker.bookmark.skips)
        executor.skips.report = self._report_skip
        executor.on_progress = self.seeker.report_progress
        executor.warn = self.listener.warn
        executor.on_file = self._report_file
        executor.on_sampled = self.listener.sampled
        self.seeker.prepare(executor)
        threads = executor.threads_before(executor.output) if executor.optimizes else []
        self.state.use_threads({node.stage: node for node in threads})
        executor.bind()

    def _close_pass(self) -> None:
        items, self._items, self.source = self._items, None, None
        # The pass is over for its reader, who has no use for an error from its clean-up.
        with ignoring_failure():
            if items is not None:
                items.close()

    def _open(self) -> Iterator[Any]:
        if self.is_first_pass:
            self.seeker.check_files()
            self._warn_of_racing_draws()
            self.executor.first_draws = draws.current()
            self.marker.unsent = self.marker.mark(seeks=False)
        self.source = self.executor.open()
        return self.source

    def _read(self) -> Generator[Any, Any, None]:
        if self.source is not None:
            self.state.look()  # A seek may have loaded states that the next epoch depends on.
        source = self._open() if self.source is None else self.source
        marker, next_count = self.marker, 0.0
        marker.begin_reading()
        for item in source:
            self.count += 1
            if marker.unsent:
                marker.add_digest(marker.unsent, item)
            yield item
            if self.count >= next_count:
                next_count = marker.between_items(self.count)
        self.ended = True
        self.state.savepoints.settle_threads()
        self.listener.marked(marker.last_mark())

    def _warn_of_racing_draws(self) -> None:
        if join := self.executor.thread_seeds.racing_join():
            self.listener.warn(
                f"Two inputs of {join.name} are shuffled again on each pass, in different threads, and draw "
                "their seeds from one generator. Their order can differ from run to run, and a resume may "
                f"repeat or lose samples. Prefetch after {join.name} instead of before it."
            )

    def _warn_of_unknown_draws(self) -> None:
        executor = self.executor
        ours = {node.stage for node in executor.threads_before(executor.output) if executor.optimizes}
        threads = {stage for stage in executor.graph.stages if stage.spec.reads_in_thread}
        if any(map(executor.thread_seeds.are_cycled, threads - ours)):
            self.listener.warn(
                "A shuffle draws the seed of each pass from torch's global generator, and torchdata's "
                "prefetching thread had run it ahead by an unknown amount. Later draws from that generator "
                "can differ from run to run. Use workers."
            )

    def _report_file(self, file: File) -> None:
        if self.is_first_pass:
            self.listener.opened(Opened(self.count, file))

    def _report_skip(self, skip: Skip, error: Exception) -> None:
        if self.count < self.seeker.target:
            explain(error, "max_skipped did not skip it, because the saved run had delivered this sample")
            raise error
        self.listener.skipped(skip._replace(before_item=self.count), error)
