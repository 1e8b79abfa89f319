"""The dispatching process: reads the branch that cannot be replicated, and deals its items in turn.

It reads on while any worker has room, because the main process may be waiting for that worker. The items of a
worker that takes fewer queue up meanwhile, on disk once they are many.
"""

from __future__ import annotations

from typing import Any

from safeloader.channel.connection import Connection, Line
from safeloader.channel.failures import plainly
from safeloader.channel.messages import Begin, Go, Leave, Taken
from safeloader.channel.sender import Sender, Window
from safeloader.errors import WorkerError
from safeloader.execution.hooks import call_hook
from safeloader.execution.runner import Started
from safeloader.plan.operations import OPERATIONS
from safeloader.upstream.api import DataPipe
from safeloader.workers.child.producer import Job, Producer

BACKLOG_WARNING_BYTES = 1 << 30
_NO_SKIPS = (
    "it comes before sharding_round_robin_dispatch, which would deal every later sample to another worker. "
    "Move the stage after it"
)


class Dispatcher(Producer):
    """The loop of the dispatching process."""

    def __init__(self, name: str, job: Job, main: Line, peers: list[Connection], window: Window) -> None:
        super().__init__(
            name,
            job,
            main,
            [Sender(peer, window, name, job.options.probe) for peer in peers],
            "dispatcher",
            _NO_SKIPS,
        )
        self._turn = 0
        self._has_warned = False
        self._readings = 0  # Of the branch in this pass. More than one if the workers cycle over it.

    def prepare(self) -> DataPipe:
        return self.job.pipe  # type: ignore[no-any-return]

    def begin(self, message: Begin) -> Started | None:
        if message.number != self.number:  # A replacement can be told twice to begin the same pass.
            for sender in self.senders:  # Wakes the workers that are still waiting for the last pass.
                sender.end(plainly(WorkerError("A new epoch has begun.")))
        self._readings = 0
        return super().begin(message)

    def reset(self, pipe: DataPipe, seeds: Any, iter_reset_fn: Any) -> DataPipe:
        OPERATIONS.seed_process(pipe, self.job.info, seeds, shared=True)
        # The hooks may set up this process, but what they add to the graph is added by the workers.
        call_hook("iter_reset_fn", iter_reset_fn, pipe)
        call_hook("worker_reset_fn", self.job.reset_fn, pipe, self.job.info, seeds)
        return pipe

    def produce(self) -> bool:
        for item in self.stream.items():
            sender = self.senders[self._turn]
            self._turn = (self._turn + 1) % len(self.senders)
            if sender.open and sender.put((item,)):
                self._check_backlog(sender)
                return True
        return False

    def _check_backlog(self, sender: Sender) -> None:
        waiting = sender.connection.unsent.size
        if waiting > BACKLOG_WARNING_BYTES and not self._has_warned:
            self._has_warned = True
            text = (
                f"sharding_round_robin_dispatch has {waiting >> 20} MB of items waiting in a temporary file "
                f"for worker process {self.senders.index(sender)}, and this can grow until the epoch ends. "
                "Every worker is dealt as many items and must deliver as many in turn, so the queue grows "
                "when a filter or flatmap gives more items in one worker than in another. Move that stage "
                "before sharding_round_robin_dispatch, or shuffle before it."
            )
            self.warn(text)

    def handle(self, message: Any, connection: Connection) -> None:
        sender = next(sender for sender in self.senders if sender.connection is connection)
        if isinstance(message, Taken):
            sender.taken(message)
        elif message.number != self.number:
            return
        elif isinstance(message, Leave):
            sender.open = False
        elif isinstance(message, Go) and message.repeat == self._readings:
            if self._readings:
                self.stream.read_again(self.stream.count)
            self._readings += 1
            self._turn = 0
            self.running = True
