"""A worker process: one replica of the pipeline."""

from __future__ import annotations

from typing import Any

import torch

from safeloader.channel.connection import Connection, Line
from safeloader.channel.failures import Failure
from safeloader.channel.messages import Begin, Go, Leave, Settled, Skip, Taken
from safeloader.channel.sender import Sender, Window
from safeloader.execution.hooks import call_hook
from safeloader.execution.marks import Leaving
from safeloader.execution.runner import Started
from safeloader.plan.comparing import threads_of
from safeloader.plan.model import build_graph
from safeloader.plan.operations import OPERATIONS
from safeloader.upstream.api import DataPipe
from safeloader.upstream.operations import provide_worker_info
from safeloader.workers.child.feed import Feed
from safeloader.workers.child.producer import Job, Producer


class Worker(Producer):
    """The loop of a worker process."""

    def __init__(self, name: str, job: Job, main: Line, peers: list[Connection], window: Window) -> None:
        super().__init__(name, job, main, [Sender(main, window, name, job.options.probe)], "worker")
        self._feed: Feed | None = None
        if peers:
            self._feed = Feed(
                peers[0],
                job.options.probe,
                self.warn,
                lambda: self.stream.count,
                lambda: self._feed.used_for(self.delivered()) if self._feed else 0,
            )
        self._source_may_shard = False
        self.seeks = self._feed is None  # What the dispatcher has dealt cannot be read again.
        self._finished = False

    def prepare(self) -> DataPipe:
        job = self.job
        # Where anything else shards, a source that asks torch which worker it is in would shard twice.
        self._source_may_shard = not (
            self._feed is not None
            or job.init_fn is not None
            or any(hasattr(type(stage.pipe), "apply_sharding") for stage in build_graph(job.pipe).stages)
        )
        pipe = OPERATIONS.shard_for_worker(job.pipe, job.info, self._feed)
        return call_hook("worker_init_fn", job.init_fn, pipe, job.info)

    def begin(self, message: Begin) -> Started | None:
        self._finished = False
        if self._feed is not None:
            if self._runner.stream:  # A thread of the last pass may still be reading the feed.
                self.stream.executor.stop_threads(None)
            self._feed.begin(message.number)
        return super().begin(message)

    def settle(self, leaving: Leaving) -> Settled:
        if self._feed is None:
            return super().settle(leaving)
        # Whether it has met its end depends on timing. Whether it has one more item does not.
        count, ended = self.stream.read_up_to(0 if leaving.failed else leaving.taken + 1)
        has_ended = ended and count <= leaving.taken
        # A thread that has met the end has filled its queue, unless it is torchdata's.
        is_exact = not self._feeds_thread() or (has_ended and self.stream.executor.optimizes)
        settled = super().settle(leaving)
        fed = self._feed.count if has_ended else self._feed.used_for(leaving.taken)
        return settled._replace(
            fed=fed, is_estimate=not is_exact and (not has_ended or self._feed.is_reading)
        )

    def reset(self, pipe: DataPipe, seeds: Any, iter_reset_fn: Any) -> DataPipe:
        OPERATIONS.seed_process(pipe, self.job.info, seeds, shared=False)
        if self._source_may_shard:
            provide_worker_info(self.job.info, torch.initial_seed(), pipe)
        pipe = call_hook("iter_reset_fn", iter_reset_fn, pipe)
        return call_hook("worker_reset_fn", self.job.reset_fn, pipe, self.job.info, seeds)

    def produce(self) -> bool:
        return self.senders[0].put(self.stream.output())

    def finish(self, failure: Failure | None = None) -> None:
        self._finished = True
        if self._feed is not None:
            if self._feed.connection.closed:
                self.running = False  # The main process will say how the dispatcher died.
                return
            self._feed.connection.send(Leave(self.number))
        super().finish(failure)

    def handle(self, message: Any, connection: Connection) -> None:
        if isinstance(message, Taken):
            self.senders[0].taken(message)
        elif isinstance(message, Go):
            self.running = not self._finished

    def skip(self, message: Skip) -> int | None:
        sender, total = self.senders[0], message.total
        sender.delivered = max(sender.delivered, message.delivered)
        if not self._finished:
            with self.failures_end_the_pass():
                if self.stream.skip_to(total) < total:
                    self.finish()
        return None if self._feed is not None and self._feed.connection.closed else self.stream.count

    def _feeds_thread(self) -> bool:
        threads = threads_of(self.stream.executor.graph)
        return any(thread for stage, thread in threads.items() if stage.pipe is self._feed)
