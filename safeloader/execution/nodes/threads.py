"""The node that calls a function in a pool of threads, and what it has in common with `prefetch`."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

from safeloader.execution.buffered import Buffered
from safeloader.execution.skips import SKIPPED, Gap, tell_readers
from safeloader.storage.retries import retrying_in_pool
from safeloader.upstream.api import iter_pipes
from safeloader.upstream.iteration import function_of


class ReadingAhead(Buffered):
    """A node that reads its input ahead, and yields the items in the same order."""

    given = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source = self.inputs[0].origin_source
        self.sets_origin = self._source is not None  # type: ignore[misc]
        self._gaps: deque[tuple[int, Gap]] = deque()

    def input_skipped(self, gap: Gap) -> bool:
        """Queue the skip, so that later stages learn of it after the items that came before it."""
        self._gaps.append((self.taken, gap))
        return True

    def _pass_gaps_on(self) -> None:
        while self._gaps and self._gaps[0][0] <= self.given:
            tell_readers(self, self._gaps.popleft()[1])

    def oldest(self) -> int:
        return self.given

    def progress(self) -> Any:
        return self.given, self.taken

    def _origin_of_input(self) -> Any:
        return self._source and self._source.origin


class ThreadPoolMap(ReadingAhead):
    """`threadpool_map`."""

    @staticmethod
    def examples() -> list[Any]:
        source = iter_pipes.IterableWrapper
        return [
            source(range(count)).threadpool_map(str, scheduled_tasks=2, max_workers=1) for count in (1, 5)
        ]

    def all_kept(self) -> Any:
        """Count the calls that are still running too, because skips are recorded by the call's number."""
        calls = self.calls + self.taken - self.given if self.is_suspended else self.calls
        return (None, None, None, calls) if self.executor.skips.are_possible else None

    def items(self) -> Generator[Any, Any, None]:
        resumption, pipe, executor = self.start(), self.pipe, self.executor
        self.given = self.taken
        if resumption is None:
            self.checkpoint()
        function = retrying_in_pool(function_of(pipe, "fn"), executor.options.retries)
        if probe := executor.options.probe:
            function = probe.timed_in_pool(self, function)
        tasks: deque[tuple[Any, Any, Future[Any]]] = deque()

        def collect(item: Any) -> Any:
            return task.result()

        result_of = executor.skips.calling(self, collect) if executor.skips.are_possible else collect
        with ThreadPoolExecutor(max_workers=pipe.max_workers, **pipe.threadpool_kwargs) as pool:
            source = self.inputs[0].open()

            def submit(count: int) -> None:
                for self.taken, item in enumerate(islice(source, count), self.taken + 1):
                    tasks.append((item, self._origin_of_input(), pool.submit(function, item)))

            if resumption:
                self.given, taken = resumption.progress
                self.calls += sum(1 for _ in islice(source, self.given - self.taken))
                self.taken = self.given
                submit(taken - self.given)
                yield None
            else:
                submit(pipe.scheduled_tasks)
            while tasks:
                submit(1)
                self._pass_gaps_on()
                item, self.origin, task = tasks.popleft()
                self.given += 1
                try:
                    result = result_of(item)
                except Exception as error:
                    self.blame(error, item)
                    raise
                if result is not SKIPPED:
                    yield result
            self._pass_gaps_on()
