"""Run a saved rank that had no workers in a worker process, so that several of them load side by side."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from safeloader.errors import LoaderWarning, warn_user
from safeloader.execution.hooks import OwnIteration
from safeloader.execution.reshuffles import Reshuffles
from safeloader.options import Options
from safeloader.ranks.read_ahead import ReadAhead
from safeloader.resume.progress import EpochStart, RankProgress
from safeloader.runtime.run import Run
from safeloader.runtime.saved_rank import SavedRank
from safeloader.upstream.api import IterDataPipe, MultiProcessingReadingService
from safeloader.upstream.randomness import for_epoch, numbers_for

_NEWS_SECONDS = 0.1


class _News(NamedTuple):
    """It travels with an item now and then, and always after a skip or a warning."""

    taken: int  # Its marks serve any state that has used at least this many items.
    progress: RankProgress
    warnings: list[str]


class _Source(OwnIteration, IterDataPipe[Any]):
    """The worker's whole pipeline. It yields news or None, followed by an item unless that was the end."""

    def __init__(self, new_rank: Callable[[], SavedRank]) -> None:
        self.new_rank = new_rank

    def items(self) -> Iterator[Any]:
        said: list[str] = []
        _collect_warnings(said)
        rank = self.new_rank()

        def news(taken: int) -> _News:
            found = _News(taken, rank.progress(), said.copy())
            said.clear()
            return found

        try:
            taken, due, skips = rank.taken_before, 0.0, -1
            for item in rank.items():
                rank.advance(taken)
                if said or skips != len(rank.skips) or monotonic() > due:
                    due, skips = monotonic() + _NEWS_SECONDS, len(rank.skips)
                    yield news(taken), item
                else:
                    yield None, item
                taken += 1
            rank.advance(taken)
            yield (news(taken),)
        finally:
            rank.close()


class RankInWorker:
    """Has the methods of the `SavedRank` that `new_rank` makes. `progress` is that rank's in the state."""

    def __init__(
        self, new_rank: Callable[[], SavedRank], progress: RankProgress, context: Any, options: Options
    ) -> None:
        service = MultiProcessingReadingService(1, context)
        self._run = Run(_Source(new_rank), service, Options(options.timeout, options.max_restarts), ())
        self._usable, self.skips = progress, progress.skips
        self._later: deque[_News] = deque()

    def begin(self) -> ReadAhead:
        run, seeds = self._run, for_epoch(numbers_for(0), 0)
        run.start(None)
        run.begin_epoch(EpochStart(seeds, True, 0, None, Reshuffles, RankProgress(), False), int, None)
        return ReadAhead(run.output, run.as_stages, self._items())

    def advance(self, taken: int) -> None:
        while self._later and self._later[0].taken <= taken:
            self._usable = self._later.popleft().progress

    def progress(self) -> RankProgress:
        return replace(self._usable, skips=self.skips)

    def close(self) -> None:
        self._run.close()

    def _items(self) -> Iterator[Any]:
        for news, *item in self._run.timed_items():
            if news:
                self._later.append(news)
                self.skips = news.progress.skips
                for text in news.warnings:
                    warn_user(text)
            yield from item


def _collect_warnings(said: list[str]) -> None:
    """The loader's own are for the training process to give."""
    show = warnings.showwarning

    def collect(message: Any, category: Any, *rest: Any) -> None:
        said.append(str(message)) if issubclass(category, LoaderWarning) else show(message, category, *rest)

    warnings.simplefilter("always", LoaderWarning)
    warnings.showwarning = collect  # type: ignore[assignment]
