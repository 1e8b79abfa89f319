"""Read one stream's items in one epoch: count them, have marks made, and seek to a saved position."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import Any

from safeloader import rng
from safeloader.engine import declared
from safeloader.engine.digests import quick_digest
from safeloader.engine.executor import Executor
from safeloader.engine.marking import Listener, Marker
from safeloader.engine.marks import Body, Bookmark, Counters, File, Mark, Opened, counted_by, counters_differ
from safeloader.engine.node import CannotSeek
from safeloader.engine.nodes.own_code import OwnCode
from safeloader.engine.origins import track
from safeloader.engine.skips import Skip
from safeloader.errors import StateError, explain, ignoring_failure, raise_if_from_handler

_REPORT_SECONDS = 0.05
_SLOW_SECONDS = 10
_END = object()
OTHER_ITEMS = (
    "The resumed pipeline does not give the items that the saved run gave, so the rest of this epoch may "
    "repeat or lose samples. The data or a function has changed, or a stage draws random numbers that the "
    "loader does not seed. If only an augmentation differs, no sample is affected."
)
OTHER_COUNTS = "the stages have read more or fewer items than they had in the saved run"


class Reading:
    """Reads an epoch from its start or from a bookmark. `runner.Stream` adds how it is left."""

    def __init__(self, new_executor: Callable[[], Executor], listener: Listener, bookmark: Bookmark) -> None:
        self.count = 0
        self.ended = False
        self.target: float = 0  # The count that it is going to, while it passes over items.
        self.listener, self.marker = listener, Marker(listener, bookmark.mark)
        self._new_executor = new_executor
        self._source: Iterator[Any] | None = None
        self._items: Generator[Any, Any, None] | None = None
        self._skips = list(bookmark.skips)
        self._began = self._reported = 0.0
        self._is_trying = False  # A seek, after which a replay may still succeed.
        self._makes_marks = True
        self._follow(bookmark)
        self._use(new_executor())

    def load_start(self) -> None:
        """Give the stages the states that they had as the saved epoch began."""
        if self._body:
            self.executor.load_states(self._body.start)
            self.executor.memory.begin()

    def items(self) -> Iterator[Any]:
        if self._items is None:
            self._items = self._read()
        return self._items

    def output(self) -> Iterator[Any]:
        """The items as the loader gets them: after the counts of any `mix`, and with any origins."""
        items = map(self._report_mixes, self.items()) if self._mixes else self.items()
        return map(self._with_origins, items) if self._with_origins else items

    def own_iterator(self) -> Any:
        if not self.executor.optimizes:
            return self._source or self._open()
        node = self.executor.inner_node(self.executor.graph.output)
        return node.own_iterator() if isinstance(node, OwnCode) else None

    def read_again(self, count: int) -> None:
        """Begin a further pass in the same epoch, whose first item follows `count` others."""
        self._close_pass()
        self.count, self.ended, self.marker.is_first_pass = count, False, False
        self._follow(Bookmark())

    def first_draws(self) -> tuple[tuple[str, bytes], ...]:
        """As the epoch began, those global generators that have moved since."""
        if self._source is None and not self.count:
            return ()
        return tuple(rng.changed_states(self.executor.first_draws, rng.saved_states()).items())

    def counters(self) -> Counters:
        executor = self.executor
        if not executor.output.seeks:
            return self.count, (), executor.samples()
        # An opaque stage may read its input in a thread. That risk is taken only once there are draws.
        takes_risk = executor.has_drawn and not executor.threads_before(executor.output)
        return self.count, counted_by(executor.counting, with_replayed=takes_risk), executor.samples()

    def skip_to(self, target: float) -> int:
        """Pass over the items before number `target`, by a seek if possible. Returns how many there were."""
        mark, self.target, self._began = self._bookmark.mark, target, monotonic()
        try:
            if self._source is None and self._body and mark:
                self._go_to(mark, self._body)
            same_content = True
            for number, (count, _) in enumerate(self._bookmark.earlier_weights):
                if self.count <= count <= target:
                    same_content &= self._replay(count)
                    for mix in self._mixes:
                        mix.change_weights(number)
            same_content, count = self._replay(target) and same_content, self.count
            self._report_mixes(None)
            # A stage may do something after its last item, as a cache does.
            if mark and mark.ended and mark.count == count and next(self.items(), _END) is not _END:
                self.met_other_samples("the epoch now goes on where it had ended")
            elif not same_content:
                self.listener.warn(OTHER_ITEMS)
        finally:
            self.target = 0
        return count

    def met_other_samples(self, cause: str) -> None:
        if self._is_trying:
            raise CannotSeek(f"after a seek, {cause}. Check what their state_dict() holds")
        # An earlier format's checksums cannot tell other samples from other content. An epoch that is read
        # only for what it leaves to the next delivers nothing, and the next one checks its own samples.
        if self.executor.peers is None or not self._bookmark.in_mid_epoch:
            self.listener.warn(OTHER_ITEMS)
            return
        self.executor.options.checks.resume_differs(
            f"This resume would repeat or lose samples, because {cause}. The data or a function has changed, "
            "or a stage chooses samples with a generator that is not seeded. Restore it, or seed it in a "
            "set_seed(seed) method.",
            self.listener.warn,
        )

    def close(self, seconds: float | None = None) -> None:
        self._close_pass()
        self.executor.release(seconds)

    def _follow(self, bookmark: Bookmark) -> None:
        for count, _ in bookmark.earlier_weights:
            if (mark := bookmark.mark) and count >= mark.count:  # The later items had the old weights.
                bookmark = bookmark._replace(mark=mark._replace(digests=mark.digests[: count - mark.count]))
        self._bookmark = bookmark
        self._body = Body.from_bytes(bookmark.mark.body) if bookmark.mark else None
        self._slow_because = bookmark.mark and bookmark.mark.slow_because

    def _use(self, executor: Executor) -> None:
        self.executor = self.marker.executor = executor
        executor.skips.repeat(self._bookmark.skips)
        executor.skips.report = self._report_skip
        executor.on_progress, executor.on_file = self._report_progress, self._report_file
        executor.warn, executor.on_sampled = self.listener.warn, self.listener.sampled
        executor.on_other_samples, executor.reads_ahead = self.met_other_samples, self._makes_marks
        if mark := self._bookmark.mark:
            for samples in filter(None, (mark.samples, mark.counters and mark.counters[2])):
                executor.expect(declared.loads(samples))
            executor.draws_from_script = bool(mark.first_draws)
        self._mixes: list[Any] = [node for node in executor.all_nodes if hasattr(node, "change_weights")]
        for mix in self._mixes:
            mix.follow(self._bookmark.earlier_weights, self._body.evidence if self._body else {})
        self._with_origins = track(executor) if executor.options.track_origins else None
        executor.bind()

    def _close_pass(self) -> None:
        items, self._items, self._source = self._items, None, None
        # The pass is over for its reader, who has no use for an error from its clean-up.
        with ignoring_failure():
            if items is not None:
                items.close()

    def _start_again(self, first_draws: rng.SavedStates) -> None:
        """Go back to the epoch's start. Every watched stage must be one that `can_restart`."""
        self.close()
        self.executor.restart_watched()
        rng.load_states(first_draws)
        self.count, self.ended, self.marker.unsent = 0, False, None
        self._use(self._new_executor())
        self.executor.first_draws = first_draws
        self.executor.load_states(self.marker.start)

    def _can_start_again(self) -> bool:
        executor = self.executor
        for watch in executor.memory.watches.values():
            watch.look()
        changed = (each for each in executor.memory.watches.values() if each.changed)
        return all(executor.can_restart(watch, self.marker.start) for watch in changed)

    def _open(self) -> Iterator[Any]:
        if self.marker.is_first_pass:
            self._check_files()
            self.executor.first_draws = rng.saved_states()
            self.marker.unsent = self.marker.mark(0, seeks=False) if self._makes_marks else None
        self._source = self.executor.open()
        return self._source

    def _read(self) -> Generator[Any, Any, None]:
        source = self._open() if self._source is None else self._source
        marker, next_count = self.marker, 0.0 if self._makes_marks else math.inf
        marker.begin_reading()
        for item in self._watched(source):
            self.count += 1
            if marker.unsent:
                marker.add_digest(marker.unsent, self.count, item)
            yield item
            if self.count >= next_count:
                next_count = marker.between_items(self.count)
        self.ended = True
        if self._makes_marks:
            marker.send_last_mark(self.count)

    def _watched(self, source: Iterator[Any]) -> Iterator[Any]:
        return source

    def _check_files(self) -> None:
        """Give the nodes what the saved run had found. They raise a StateError if it has changed."""
        mark = self._bookmark.mark
        if mark and self._body and self._bookmark.in_mid_epoch and not mark.ended:
            files: dict[int, dict[int, Any]] = {}
            for key, number, fact, checksums in mark.files:
                files.setdefault(key, {}).update({number: fact, ~number: checksums})
            self.executor.check(self._body.evidence | files)

    def _go_to(self, mark: Mark, body: Body) -> None:
        """Seek if that works. Otherwise the stream is left at its start."""
        executor = self.executor
        self._check_files()
        rng.load_states(dict(mark.first_draws))
        first = executor.first_draws = rng.saved_states()
        reachable = mark.count < self.target or (mark.ended and mark.count == self.target)
        # Draws can make a seek fail, and by then it would have changed what cannot be changed back.
        is_safe = not (mark.carried and body.generators)
        if body.position is None or not (reachable and is_safe and (mark.ended or executor.output.seeks)):
            return
        same_content: bool | None = None
        undos = [
            watch.undoing() for stage, watch in executor.memory.watches.items() if stage in executor.declared
        ]
        try:
            self._is_trying = True
            if same_content := self._seek(mark, body):
                return
            failure = "its stages gave other items after a seek. Check what their state_dict() holds"
        except StateError:
            raise
        except Exception as error:
            raise_if_from_handler(error)
            failure = str(error) if isinstance(error, CannotSeek) else f"a seek raised {error!r}"
        finally:
            self._is_trying = False
        if not mark.carried or self._can_start_again():
            self.marker.seek_failure = self._slow_because = failure
            self.close()
            for undo in undos:
                undo()
            self._start_again(first)
        elif same_content is False:
            self.listener.warn(OTHER_ITEMS)
        else:
            raise StateError(
                f"This resume could not seek, because {failure}. By then it had changed {mark.carried}, so "
                'it cannot start over. Load the state into a loader with resume="replay".'
            )

    def _seek(self, mark: Mark, body: Body) -> bool:
        executor = self.executor
        assert body.position is not None
        executor.has_drawn, executor.is_seeking = bool(body.generators), True
        try:
            executor.output.restore(body.position)
        finally:
            executor.is_seeking = False
        rng.load_states(executor.first_draws | body.generators)
        self.count, self._source = mark.count, iter(()) if mark.ended else executor.open()
        if mark.ended:
            executor.output.forget_pass()
        checked = min(self.target, mark.count + len(mark.digests))
        same_content = self._replay(checked)
        if self.count < checked:
            raise CannotSeek("its stages ended too soon after a seek. Check what their state_dict() holds")
        return same_content

    def _replay(self, target: float) -> bool:
        """False if an item that the mark has a checksum of is not as it was."""
        mark = self._bookmark.mark
        first, digests, counters = (mark.count, mark.digests, mark.counters) if mark else (-1, (), None)
        items, is_same = self.items(), True
        while self.count < target:
            if self.count == first and self.executor.memory.has_company and self._body:
                rng.load_states(self._body.generators)  # The script may have drawn between the earlier items.
            if (item := next(items, _END)) is _END:
                break
            count = self.count
            if 0 <= (index := count - 1 - first) < len(digests) and quick_digest(item) != digests[index]:
                is_same = False
            if counters and counters[0] == count and counters_differ(counters, self.counters()):
                self.met_other_samples(OTHER_COUNTS)
            self._report_progress(count, target, replaying=first <= 0 or count <= first)
        return is_same

    def _report_progress(self, done: int, total: float, replaying: bool = False) -> None:
        now = monotonic()
        if now < self._reported + _REPORT_SECONDS:
            return
        self._reported, elapsed = now, now - self._began
        self.listener.progressed(self.count)
        expected = elapsed * total / done if total < math.inf else elapsed
        if elapsed > _SLOW_SECONDS and not (replaying or self._slow_because):
            self._began = math.inf
            self.listener.warn(
                f"This resume has taken {elapsed:.0f} seconds so far to read again what the stages held. "
                "That is about ten times a shuffle's buffer, and the earlier part of a flatmap's current "
                "item. Move slow functions after those stages, or make them hold less."
            )
        elif elapsed > 1 and expected > _SLOW_SECONDS and (replaying or self._slow_because):
            self._began = math.inf  # It is said once.
            self.listener.warn(
                f"This resume reads the epoch again up to the saved position, which will take about "
                f"{expected:.0f} seconds{f', because {self._slow_because}' if self._slow_because else ''}. "
                "`safeloader rule slow-resume` says how to make it seek."
            )

    def _report_file(self, file: File) -> None:
        if self.marker.is_first_pass:
            self.listener.opened(Opened(self.count, file))

    def _report_mixes(self, item: Any) -> Any:
        for mix in self._mixes:
            if counts := mix.news():
                self.listener.mixed((self.count, counts))
        return item

    def _report_skip(self, skip: Skip, error: Exception) -> None:
        if self.count < self.target:
            explain(error, "max_skipped did not skip it, because the saved run had delivered this sample")
            raise error
        self._skips.append(skip)
        self.listener.skipped(skip._replace(before_item=self.count), error)
