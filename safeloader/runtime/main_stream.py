"""The stages that run in the main process: all of them without workers, or else those after the merge."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from safeloader.checkpoint.progress import EpochStart
from safeloader.engine.hooks import OwnIteration
from safeloader.engine.marks import (
    MAIN_STREAM,
    MOST_MARKS,
    Bookmark,
    Counters,
    Leaving,
    Mark,
    MarkLog,
    Opened,
    counters_differ,
)
from safeloader.engine.nodes import own_code
from safeloader.engine.origins import Mixed, SourceLog
from safeloader.engine.reading import OTHER_COUNTS
from safeloader.engine.runner import Reseeding, Runner, Started, Stream
from safeloader.engine.skips import Skip
from safeloader.engine.taps import Peers, Sampled
from safeloader.graph.model import build_graph
from safeloader.options import Options
from safeloader.ranks.lockstep import Lockstep
from safeloader.rng import generators_untouched
from safeloader.runtime.supervised import InProcessEnd
from safeloader.upstream.api import DATAPIPE_TYPES, DataPipe, IterDataPipe
from safeloader.workers.passes import Merged
from safeloader.workers.pool import Merge

_MOST_AHEAD = 4096  # More items than the lockstep holds.


class MainStream:
    """Runs the graph below the lockstep and the service's prefetching, and listens to its stream."""

    def __init__(
        self,
        pipe: DataPipe,
        options: Options,
        share: Collection[object],
        on_skip: Callable[[Skip, Exception], None],
        warn: Callable[[str], None],
        on_sampled: Callable[[Sampled], None],
    ) -> None:
        self.started: Started | None = None
        self.only_passes_on = False  # Its items are the workers', one for one.
        self.has_threads = self.is_prefetched = self.hides_count_in_thread = False
        self.skipped, self.warn, self.sampled = on_skip, warn, on_sampled
        self.syncing_stages: list[Any] = []
        self._root: Any = pipe
        self._end: InProcessEnd | None = None
        self._runner = Runner("main", options, self, share)
        self._marks, self.sources = MarkLog(), SourceLog()
        self._delivered: Callable[[], int] = lambda: 0
        self.is_read_ahead = False
        self._is_bound = self._is_fed = self._was_opened = self._may_seek = self._is_left = False
        self._on_progress: Callable[[int], object] = lambda more: None
        self._reported = 0
        # Set where the stream is read ahead, and stages here hide how many of the workers' items it used.
        self.count_merged: Callable[[], Merged] | None = None
        self._merged: deque[tuple[int, Merged]] = deque(maxlen=_MOST_AHEAD)

    @property
    def count(self) -> int:
        return self._runner.stream.count if self._runner.stream else 0

    @property
    def may_remember(self) -> bool:
        return bool(self._runner.stream and self._runner.stream.may_remember)

    def is_under(self, output: Any) -> bool:
        """Whether the user's items are this stream's. A custom service may make others of them."""
        return isinstance(output, IterDataPipe) and self._may_skip

    def find_root(self, output: Any) -> None:
        root = output.datapipe if isinstance(output, Lockstep) else output
        self._end = root if isinstance(root, InProcessEnd) else None
        root = root if self._end is None else self._end.epoch_pipe()
        if root is self._root and isinstance(root, Merge) and self._end is None and self.only_passes_on:
            return  # As in the last epoch.
        self._root = root if isinstance(root, DATAPIPE_TYPES) else self._root
        stages = build_graph(self._root).stages
        self.syncing_stages = [stage.pipe for stage in stages if stage.spec.syncs_ranks]
        self.is_prefetched = self._end is not None and self._end.prefetch > 0
        self.has_threads = self.is_prefetched or any(stage.spec.reads_in_thread for stage in stages)
        self.only_passes_on = isinstance(stages[0].pipe, Merge) and all(
            stage.spec.only_passes_on for stage in stages[1:]
        )
        reads_in_thread = any(stage.spec.reads_in_thread for stage in stages)
        self.hides_count_in_thread = reads_in_thread and not self.only_passes_on
        ours = [stage.pipe for stage in stages if isinstance(stage.pipe, OwnIteration)]
        self._may_skip = isinstance(root, IterDataPipe) and all(isinstance(each, Merge) for each in ours)
        self._is_fed = bool(ours)
        self._may_seek = self._may_skip and not ours and not self.syncing_stages
        self._is_iterated = isinstance(root, IterDataPipe)

    def before_seeding(self) -> None:
        self.close(None)
        if not isinstance(self._root, Merge):
            self._runner.before_seeding(self._root)

    def start(
        self,
        output: Any,
        start: EpochStart,
        peers: Peers | None,
        delivered: Callable[[], int],
        earlier_weights: tuple[tuple[int, Any], ...] = (),
    ) -> None:
        self._merged.clear()
        self.sources = SourceLog()
        was_merge = isinstance(self._root, Merge)
        self.find_root(output)
        self.started, self._marks, self._was_opened, self._delivered = None, MarkLog(), False, delivered
        if isinstance(self._root, Merge):
            return
        if was_merge:  # A hook has added stages for this epoch.
            self._runner.before_seeding(self._root)
        bookmark = Bookmark() if self.only_passes_on else start.bookmark(MAIN_STREAM)
        self.started = self._runner.start(
            self._root,
            start.label,
            bookmark._replace(earlier_weights=earlier_weights),
            start.reseeding,
            peers and replace(peers, in_thread=self.is_prefetched),
            seeks=self._may_seek,
            new_reshuffles=start.new_reshuffles,
            runs_nodes=self._is_iterated,
        )
        self._marks, self._is_left = MarkLog(bookmark.mark or self.started.mark), False
        if self._is_iterated:
            own_code.bind(self._root, self._open)
            self._is_bound = True

    def reseed(self, reseeding: Reseeding) -> None:
        if self.started:
            self.started = self._runner.reseed(reseeding)
            self._marks = MarkLog(self.started.mark)

    def skip(self, count: float, counters: Counters | None, on_progress: Callable[[int], object]) -> int:
        """`counters` are the saved run's, if it has any for this count."""
        stream = self._runner.stream
        assert stream is not None
        self._on_progress, self._reported = on_progress, 0
        found = stream.skip_to(count)
        if counters_differ(counters, stream.counters()):
            stream.met_other_samples(OTHER_COUNTS)
        return found

    def discard(self, items: Iterable[Any], count: float, on_progress: Callable[[int], object]) -> int:
        found = 0
        for found, _ in enumerate(islice(items, None if count == math.inf else int(count)), 1):  # noqa: B007
            on_progress(1)
        return found

    def mark(self, taken: int) -> Mark | None:
        stream = self._runner.stream
        if self.only_passes_on or stream is None:
            return None
        # A state's `delivered` may be lowered by one, for a framework that reads one item ahead.
        # Workers may remember something, so a stream that they feed is never taken straight to its end.
        ended = stream.ended and stream.count == taken and not self._is_fed
        count, used = (taken - 1, taken) if self._may_skip else (0, math.inf)
        mark = self._marks.before(count, used, ended)
        return mark and mark._replace(first_draws=stream.first_draws())

    def merged_for(self, taken: int) -> Merged | None:
        """How many of the workers' items its first `taken` used, if it has read on since."""
        return next((merged for count, merged in reversed(self._merged.copy()) if count == taken), None)

    def counters(self, taken: int) -> Counters | None:
        stream = self._runner.stream
        return stream.counters() if stream and stream.count == taken and not self.is_prefetched else None

    @property
    def draws_ahead(self) -> bool:
        """Whether a thread may draw seeds from the script's generator as it reads ahead."""
        if not (stream := self._runner.stream) or not self.has_threads or self._is_fed:
            return False
        executor = stream.executor
        threads = [node.stage for node in executor.threads_before(executor.output)]
        ends = [executor.graph.output] if self.is_prefetched else threads
        return any(map(executor.thread_seeds.may_be_drawn, ends))

    def fill_queues(self) -> None:
        """So that the seeds that threads have drawn depend only on how many items were delivered."""
        if (stream := self._runner.stream) and stream.count and self.draws_ahead:
            if self._end is not None:
                self._end.fill()
            stream.executor.fill_queues()

    def leave(self, leaving: Leaving | None) -> str | None:
        stream = self._runner.stream
        self._release(None)
        if stream is None or self._is_left:
            return None
        self._is_left = True
        was_read = stream.count or stream.ended or not self._is_iterated
        with generators_untouched():
            return stream.leave(leaving if was_read and self._may_skip and not self.only_passes_on else None)

    def close(self, seconds: float | None) -> None:
        self._release(seconds)
        if self._runner.stream:
            self._runner.stream.close(seconds)

    def own_iterator(self) -> Any:
        """What the last stage's own `__iter__` returned, if that is more than a generator."""
        return self._runner.stream and self._runner.stream.own_iterator()

    def marked(self, mark: Mark) -> None:
        self._marks.add(mark)
        if len(self._marks) > MOST_MARKS:
            needed = self._delivered() - 1 if self._may_skip else math.inf
            self._marks.forget_before(needed, keep_first=not self._may_skip)

    def mixed(self, news: Mixed) -> None:
        self.sources.extend([news])
        if not news[0] % 64:
            self.sources.advance(self._delivered() if self._may_skip else math.inf)

    def counted(self) -> None:
        if self.is_read_ahead and (counters := self._runner.stream and self._runner.stream.counters()):
            self._marks.add_counters(counters)  # Otherwise a state asks for them at its very item.

    def opened(self, opened: Opened) -> None:
        self._marks.files.add(opened)

    def delivered(self) -> float:
        stream = self._runner.stream
        if stream is None or not (self.is_read_ahead and self._may_skip) or self.only_passes_on:
            return math.inf  # It is never taken back.
        target = stream.target
        return max(self._delivered(), target if target < math.inf else 0)

    def progressed(self, count: int) -> None:
        self._on_progress(count - self._reported)
        self._reported = count

    def _open(self) -> Iterator[Any]:
        stream = self._runner.stream
        assert stream is not None
        if self._was_opened:
            stream.read_again(stream.count)
        self._was_opened = True
        # Asked for at the first item, since a resume may first seek, or start the pass again.
        items = chain.from_iterable(map(Stream.output, [stream]))
        return items if self.count_merged is None else self._noting_merged(items, self.count_merged)

    def _noting_merged(self, items: Iterator[Any], count_merged: Callable[[], Merged]) -> Iterator[Any]:
        self._merged.append((self.count, count_merged()))
        for item in items:
            yield item
            self._merged.append((self.count, count_merged()))

    def _release(self, seconds: float | None) -> None:
        """Stop the thread that reads the stream, waiting at most `seconds` for one that is stuck."""
        if self._end is not None:
            self._end.stop(seconds)
        if self._is_bound:
            own_code.unbind(self._root)
            self._is_bound = False
