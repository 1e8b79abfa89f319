"""Take a stream to a saved position: seek to its mark, check the items there, and replay the rest."""

from __future__ import annotations

import math
from time import monotonic
from typing import TYPE_CHECKING, Any

from safeloader.errors import StateError
from safeloader.execution.digests import quick_digest
from safeloader.execution.node import CannotSeek
from safeloader.execution.resuming.counters import counters_differ
from safeloader.execution.resuming.marks import Body, Bookmark, Mark
from safeloader.execution.state import draws, plain_data
from safeloader.interruptions import raise_if_from_handler

if TYPE_CHECKING:
    from safeloader.execution.executor import Executor
    from safeloader.execution.stream import Stream

_REPORT_SECONDS = 0.05
_SLOW_SECONDS = 10
_END = object()
OTHER_ITEMS = (
    "The resumed pipeline does not give the items that the saved run gave, so the rest of this epoch may "
    "repeat or lose samples. The data or a function has changed, or a stage draws random numbers that the "
    "loader does not seed. If only an augmentation differs, no sample is affected."
)
OTHER_COUNTS = "the stages have read more or fewer items than they had in the saved run"


class Seeker:
    """For one pass of a stream. Without a mark in the bookmark, it can only replay."""

    def __init__(self, stream: Stream, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        self.body = bookmark.mark and Body(*plain_data.loads(bookmark.mark.body))
        self.target: float = 0  # While it is passing over items.
        self._stream = stream
        self._slow_because = bookmark.mark and bookmark.mark.slow_because
        self._began = self._reported = 0.0
        self._is_trying = False  # A seek, after which a replay may still succeed.

    def prepare(self, executor: Executor) -> None:
        """Have the taps look out for the saved run's samples."""
        mark, executor.on_other_samples = self.bookmark.mark, self.met_other_samples
        if mark and mark.samples:
            executor.expect(plain_data.loads(mark.samples))
            executor.draws_from_script = bool(mark.first_draws)

    def met_other_samples(self, cause: str) -> None:
        if self._is_trying:
            raise CannotSeek(f"after a seek, {cause}. Check what their state_dict() holds")
        stream = self._stream
        # An earlier format's checksums cannot tell other samples from other content.
        if stream.executor.peers is None or not self.bookmark.in_mid_epoch:
            stream.listener.warn(OTHER_ITEMS)
            return
        stream.executor.options.checks.resume_differs(
            f"This resume would repeat or lose samples, because {cause}. The data or a function has changed, "
            "or a stage chooses samples with a generator that is not seeded. Restore it, or seed it in a "
            "set_seed(seed) method.",
            stream.listener.warn,
        )

    def skip_to(self, target: float) -> int:
        """Pass over the items before number `target`. Returns how many there were."""
        stream, self.target, self._began = self._stream, target, monotonic()
        try:
            if stream.source is None and self.body and self.bookmark.mark:
                self._go_to(self.bookmark.mark, self.body)
            same_content = self._replay(target)
            count, mark = stream.count, self.bookmark.mark
            # A stage may do something after its last item, as a cache does.
            if mark and mark.ended and mark.count == count and next(stream.items(), _END) is not _END:
                self.met_other_samples("the epoch now goes on where it had ended")
            elif not same_content:
                stream.listener.warn(OTHER_ITEMS)
        finally:
            self.target = 0
        return count

    def check_files(self) -> None:
        """Give the nodes what the saved run had found. They raise a StateError if it has changed."""
        mark = self.bookmark.mark
        if mark and self.body and self.bookmark.in_mid_epoch and not mark.ended:
            files: dict[int, dict[int, Any]] = {}
            for key, number, fact, checksums in mark.files:
                files.setdefault(key, {}).update({number: fact, ~number: checksums})
            self._stream.executor.check(self.body.evidence | files)

    def report_progress(self, done: int, total: float, replaying: bool = False) -> None:
        now, stream = monotonic(), self._stream
        if now < self._reported + _REPORT_SECONDS:
            return
        self._reported, elapsed = now, now - self._began
        stream.listener.progressed(stream.count)
        expected = elapsed * total / done if total < math.inf else elapsed
        if elapsed > _SLOW_SECONDS and not (replaying or self._slow_because):
            self._began = math.inf
            stream.listener.warn(
                f"This resume has taken {elapsed:.0f} seconds so far to read again what the stages held. "
                "That is about ten times a shuffle's buffer, and the earlier part of a flatmap's current "
                "item. Move slow functions after those stages, or make them hold less."
            )
        elif elapsed > 1 and expected > _SLOW_SECONDS and (replaying or self._slow_because):
            self._began = math.inf  # It is said once.
            stream.listener.warn(
                f"This resume reads the epoch again up to the saved position, which will take about "
                f"{expected:.0f} seconds{f', because {self._slow_because}' if self._slow_because else ''}. "
                "`safeloader rule slow-resume` says how to make it seek."
            )

    def _go_to(self, mark: Mark, body: Body) -> None:
        """Seek if that works. Otherwise the stream is left at its start."""
        stream, executor = self._stream, self._stream.executor
        self.check_files()
        draws.restore(dict(mark.first_draws))
        first = executor.first_draws = draws.current()
        reachable = mark.count < self.target or (mark.ended and mark.count == self.target)
        fits = mark.ended or (executor.output.seeks and body.shape == executor.shape)
        if body.position is None or not (reachable and fits):
            return
        try:
            self._is_trying = True
            if self._seek(mark, body):
                return
            failure = "its stages gave other items after a seek. Check what their state_dict() holds"
        except StateError:
            raise
        except Exception as error:
            raise_if_from_handler(error)
            failure = str(error) if isinstance(error, CannotSeek) else f"a seek raised {error!r}"
        finally:
            self._is_trying = False
        stream.marker.seek_failure = self._slow_because = failure
        stream.start_again(first)

    def _seek(self, mark: Mark, body: Body) -> bool:
        stream, executor = self._stream, self._stream.executor
        executor.has_drawn, executor.is_seeking = bool(body.generators), True
        try:
            executor.output.restore(body.position)
        finally:
            executor.is_seeking = False
        draws.restore(executor.first_draws | body.generators)
        stream.count, stream.source = mark.count, iter(()) if mark.ended else executor.open()
        if mark.ended:
            executor.output.forget_pass()
        checked = min(self.target, mark.count + len(mark.digests))
        return self._replay(checked) and stream.count == checked

    def _replay(self, target: float) -> bool:
        """False if an item that the mark has a checksum of is not as it was."""
        stream, mark = self._stream, self.bookmark.mark
        first, digests, counters = (mark.count, mark.digests, mark.counters) if mark else (-1, (), None)
        items, is_same = stream.items(), True
        while stream.count < target:
            if stream.count == first and stream.in_main_process and self.body:
                draws.restore(self.body.generators)  # The script may have drawn between the earlier items.
            if (item := next(items, _END)) is _END:
                break
            count = stream.count
            if 0 <= (index := count - 1 - first) < len(digests) and quick_digest(item) != digests[index]:
                is_same = False
            if counters and counters[0] == count and counters_differ(counters, stream.counters()):
                self.met_other_samples(OTHER_COUNTS)
            self.report_progress(count, target, replaying=first <= 0 or count <= first)
        return is_same
