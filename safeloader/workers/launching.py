"""Stand-ins for the functions with which upstream's service creates its processes and queues."""

from __future__ import annotations

from typing import Any

from safeloader.channel.sender import Window
from safeloader.plan.operations import OPERATIONS
from safeloader.upstream.api import DataPipe, WorkerInfo
from safeloader.upstream.operations import launching
from safeloader.workers.child.dispatcher import Dispatcher
from safeloader.workers.child.producer import DISPATCH_WINDOW, Job
from safeloader.workers.child.worker import Worker
from safeloader.workers.merge import Merge
from safeloader.workers.pool import Pool
from safeloader.workers.process import ChildProcess


def window_for(workers: int, worker_prefetch: int, main_prefetch: int) -> Window:
    if not worker_prefetch and not main_prefetch:
        return Window(1, chunk_items=1)
    return Window(int(1 + worker_prefetch + -(-main_prefetch // workers)))


class Launcher:
    def __init__(self, pool: Pool, arguments: dict[str, Any]) -> None:
        self._pool = pool
        self._init_fn = arguments["worker_init_fn"]
        self._window = window_for(
            arguments["num_workers"], arguments["worker_prefetch_cnt"], arguments["main_prefetch_cnt"]
        )
        self._feeds: list[Any] = []

    def replacements(self) -> dict[str, object]:
        return launching(OPERATIONS, self._worker, self._dispatcher, Merge(self._pool))

    def _worker(self, context: Any, pipe: DataPipe, info: WorkerInfo, reset_fn: Any) -> ChildProcess:
        job = Job(pipe, info, self._init_fn, reset_fn, self._pool.options)
        child = ChildProcess(context, Worker, f"worker process {info.worker_id}", job, self._window)
        child.peers = self._feeds[info.worker_id : info.worker_id + 1]
        return self._pool.add(child)

    def _dispatcher(self, context: Any, pipe: DataPipe, info: WorkerInfo, reset_fn: Any) -> ChildProcess:
        job = Job(pipe, info, None, reset_fn, self._pool.options)
        child = self._pool.add(
            ChildProcess(context, Dispatcher, "dispatching process 0", job, DISPATCH_WINDOW), dispatches=True
        )
        self._feeds = self._pool.connect(info.num_workers)
        return child
