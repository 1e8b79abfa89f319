"""The iterator that the user holds, and `loader.stats`, which says how long it waited.

Its ordinary path runs no `__next__` written in Python, which would cost a quarter of a light pipeline's
speed. It changes its class to get one when it is limited, paused or invalidated.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from time import perf_counter
from typing import Any, TypeVar

from typing_extensions import Self

from safeloader.engine.node import SKIPPING_HINT
from safeloader.engine.origins import Counts
from safeloader.errors import SafeLoaderError, explain, raise_if_from_handler
from safeloader.upstream.api import DATAPIPE_TYPES, DataLoader2Iterator

# Timing an item takes up to a microsecond, so it is done at most this often on average.
_SECONDS_PER_TIMING = 200e-6
_FREE_TIMINGS = 1000
_UNTIMED_RUN = 251  # A prime, so that the timed items do not keep falling on one place in a chunk.


@dataclass(frozen=True)
class SourceStats:
    """What a `mix` has taken from one source in this rank's streams, since the pipeline started."""

    items: int = 0
    size: float = 0  # By the `size` of the mix.
    passes: int = 0  # Those that every one of the streams has finished.


def source_totals(streams: list[Counts]) -> dict[str, list[Any]]:
    """The fields of `SourceStats` for each name. Several mixes may have a source of that name."""
    totals: dict[str, list[Any]] = {}
    for source in {source for counts in streams for source in counts}:
        columns: Iterable[Any] = zip(*(counts.get(source, (0, 0, 0)) for counts in streams), strict=True)
        items, sizes, passes = columns
        total = totals.setdefault(source[1], [0, 0, min(passes)])
        total[:] = total[0] + sum(items), total[1] + sum(sizes), min(total[2], *passes)
    return totals


@dataclass(frozen=True)
class Stats:
    """The current or last epoch, since `iter(loader)`.

    Example:
        for batch in loader:
            train_step(batch)
        print(f"waited for data {loader.stats.waiting / loader.stats.seconds:.0%} of the time")
    """

    items: int = 0  # Delivered, without those that a resume passed over.
    seconds: float = 0.0  # Up to the latest item, or the epoch's end.
    waiting: float = 0.0  # The seconds inside `next()`. It is an estimate above 5,000 items a second.
    sources: dict[str, SourceStats] = field(default_factory=dict)  # By name. They go on across epochs.


class EpochTimer:
    """Times every item while that is cheap, and otherwise a sample of them."""

    def __init__(self) -> None:
        self._began = self._latest = perf_counter()
        self._tally: Iterator[bool] = iter(())
        self._tally_before = 0
        self.failure: str | None = None  # The exception that cut the epoch short.
        self._at_ends = 0.0  # Waiting for the first item and for the end, which say nothing of the others.
        self._inside = self._outside = self._untimed = 0.0

    def count_with(self, tally: Iterator[bool]) -> None:
        """`tally` gets shorter by one with each item that is delivered."""
        self._tally, self._tally_before = tally, operator.length_hint(tally)

    def stats(self) -> Stats:
        estimated = self._untimed * self._inside / (self._inside + self._outside) if self._untimed else 0.0
        return Stats(
            self._tally_before - operator.length_hint(self._tally),
            self._latest - self._began,
            self._at_ends + self._inside + estimated,
        )

    def read(self, start: Callable[[], Iterator[Any]], finish: Callable[[], object]) -> Iterator[Any]:
        """The items that `start` returns. It is called for the first of them, and `finish` after the last."""
        asked = perf_counter()
        next_timing, is_first = asked - _FREE_TIMINGS * _SECONDS_PER_TIMING, True
        try:
            items = chain(start())  # It stays ended, and has no `close` that could wait for the pipe.
            for item in items:
                given = self._latest = perf_counter()
                if is_first:
                    self._at_ends, is_first = given - asked, False
                else:
                    self._inside += given - asked
                yield item
                asked = perf_counter()
                self._outside += asked - given
                next_timing += _SECONDS_PER_TIMING
                if next_timing > asked:
                    next_timing = asked
                    del item  # It may be large.
                    yield from islice(items, _UNTIMED_RUN)
                    self._latest = perf_counter()
                    self._untimed += self._latest - asked
                    asked = self._latest
            finish()
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = type(error).__name__
            self._end(asked)
            if isinstance(error, Exception):
                _mention_skipping(error)
            raise
        self._end(asked)

    def _end(self, asked: float) -> None:
        self._latest = perf_counter()
        self._at_ends += self._latest - asked


def _mention_skipping(error: Exception) -> None:
    """A node has done so already, unless torch's own code ran the stage."""
    raise_if_from_handler(error)
    if not isinstance(error, SafeLoaderError) and "max_skipped" not in str(error):
        explain(error, SKIPPING_HINT)


T_co = TypeVar("T_co", covariant=True)


class SafeIterator(itertools.compress, DataLoader2Iterator[T_co]):  # type: ignore[misc,type-arg]
    def __new__(cls, loader: Any, items: Iterator[T_co], tally: Iterator[bool]) -> Self:
        return super().__new__(cls, items, tally)

    def __init__(self, loader: Any, items: Iterator[T_co], tally: Iterator[bool]) -> None:
        DataLoader2Iterator.__init__(self, loader, loader.valid_iterator_id)

    def limit(self, num_batches: int | None) -> None:
        """Pause after this many more items, and again after as many once resumed. None lifts the limit."""
        self.guard()
        super().limit(num_batches)

    def guard(self) -> None:
        self.__class__ = _Guarded

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        run = self.dataloader._coordinator.own_run
        if run and isinstance(run.output, DATAPIPE_TYPES):
            return getattr(run.own_iterator(), name)
        return super().__getattr__(name)  # That of a service's own iterator.


class _Guarded(SafeIterator[T_co]):
    def __next__(self) -> T_co:
        loader = self.dataloader
        if loader._terminated:
            raise RuntimeError("This iterator has been invalidated: its loader has been shut down.")
        if self.iterator_id != loader.valid_iterator_id:
            raise RuntimeError(
                "This iterator has been invalidated, because the loader has since been iterated again or has "
                "loaded a state. To read one pipe twice at once, give it to two loaders."
            )
        loader._coordinator.note_reading()
        if not loader._is_paused and self._at_limit():
            self._pause()
        if loader._is_paused:
            raise StopIteration
        item: T_co = itertools.compress.__next__(self)
        if self.limit_threshold is not None:
            self.limit_counter += 1
            if self._at_limit():
                self._pause()
        return item

    def _at_limit(self) -> bool:
        return self.limit_threshold is not None and self.limit_counter >= self.limit_threshold
