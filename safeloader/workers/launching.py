"""Stand-ins for the processes, queues and merging stage that upstream's multiprocessing service makes."""

from __future__ import annotations

from collections.abc import Container, Iterator
from types import SimpleNamespace
from typing import Any

from safeloader.channel.chunks import Window
from safeloader.engine.hooks import OwnIteration
from safeloader.graph.model import OPERATIONS
from safeloader.upstream.api import DataPipe, IterDataPipe, WorkerInfo
from safeloader.upstream.operations import launching
from safeloader.workers.pool import Pool
from safeloader.workers.producer import DISPATCH_WINDOW, Job
from safeloader.workers.worker import Dispatcher, Worker


class Merge(OwnIteration, IterDataPipe[Any]):
    """Answers the calls that upstream's multiprocessing service makes on its own merging stage."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def items(self) -> Iterator[Any]:
        unwrapper = self.pool.unwrapper
        return map(unwrapper, self.pool.items()) if unwrapper else self.pool.items()

    def last_origin(self) -> Any:
        return self.pool.unwrapper and self.pool.unwrapper.origins

    def prefetch(self, buffer_size: int) -> Merge:
        return self  # The workers' windows do the prefetching, with no thread here.

    def reset_epoch(self, seed_generator: Any, iter_reset_fn: Any) -> None:
        self.pool.begin_epoch(seed_generator, iter_reset_fn)


_DEFAULT_PREFETCH = 10


def window_for(workers: int, worker_prefetch: int, main_prefetch: int) -> Window:
    if not worker_prefetch and not main_prefetch:
        return Window(1, chunk_items=1)
    is_default = worker_prefetch == main_prefetch == _DEFAULT_PREFETCH  # Other counts are the user's limit.
    return Window(int(1 + worker_prefetch + -(-main_prefetch // workers)), grows=is_default)


class Launcher:
    """`streams` are the numbers of the service's workers that this rank runs, if not all."""

    def __init__(self, pool: Pool, arguments: dict[str, Any], streams: Container[int] | None) -> None:
        self._pool, self._streams = pool, streams
        self._init_fn = arguments["worker_init_fn"]
        self._window = window_for(
            arguments["num_workers"], arguments["worker_prefetch_cnt"], arguments["main_prefetch_cnt"]
        )

    def replacements(self) -> dict[str, object]:
        return launching(OPERATIONS, self._worker, self._dispatcher, Merge(self._pool))

    def _worker(self, context: Any, pipe: DataPipe, info: WorkerInfo, reset_fn: Any) -> Any:
        if self._streams is not None and info.worker_id not in self._streams:
            return SimpleNamespace(start=lambda: None)
        job = Job(pipe, info, self._init_fn, reset_fn, self._pool.options)
        return self._pool.add(Worker, context, job, self._window)

    def _dispatcher(self, context: Any, pipe: DataPipe, info: WorkerInfo, reset_fn: Any) -> Any:
        job = Job(pipe, info, None, reset_fn, self._pool.options)
        return self._pool.add(Dispatcher, context, job, DISPATCH_WINDOW)
