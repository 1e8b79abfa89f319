"""The two kinds of producer: a stream of a worker, and the dispatcher that feeds the workers in turn."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from safeloader.channel import connection as connections
from safeloader.channel.chunks import Receiver, Sender, Window
from safeloader.channel.connection import Connection, Line
from safeloader.channel.failures import Failure, plainly, rebuild
from safeloader.channel.messages import Begin, End, Go, Leave, Settled, SkipTo, Taken
from safeloader.datasets.handles import handles_in, separate_file_offsets
from safeloader.engine.hooks import OwnIteration, call_hook
from safeloader.engine.marks import Leaving, Mark
from safeloader.engine.reshuffles import Reshuffles
from safeloader.engine.runner import Started
from safeloader.errors import WorkerError
from safeloader.graph.comparing import threads_of
from safeloader.graph.model import OPERATIONS, build_graph
from safeloader.options import Probe
from safeloader.rng import restore_global_states, seeded_states
from safeloader.upstream.api import DataPipe, IterDataPipe
from safeloader.upstream.operations import provide_worker_info
from safeloader.workers.producer import DISPATCH_WINDOW, Job, Producer

_SMALL_REST = 64
_GOES_ON = (
    "A stage in the workers has stopped reading the items of sharding_round_robin_dispatch and starts again, "
    "as header().cycle() does. The other workers share that pass, so it gets the next items and not the "
    "first ones. Move those stages before sharding_round_robin_dispatch."
)


class Feed(OwnIteration, IterDataPipe[Any]):
    """This worker's turn of the items that the dispatcher deals."""

    counts_items = True

    def __init__(
        self,
        connection: Connection,
        probe: Probe | None,
        warn: Callable[[str], object],
        made: Callable[[], int],
        delivered: Callable[[], int],
    ) -> None:
        """`made` counts the worker's items, and `delivered` those of ours that will not be taken back."""
        self.connection = connection
        self.count = 0  # Items of this pass.
        self._receiver = Receiver(connection, DISPATCH_WINDOW, "the dispatching process", probe)
        self._warn, self._made, self._delivered = warn, made, delivered
        self._pulls: deque[tuple[int, int]] = deque()  # The worker's count and ours, at its first pull.
        self._unread: deque[Any] = deque()
        self._number, self._repeat, self.is_reading = -1, 0, False

    def begin(self, number: int) -> None:
        self._number, self._repeat, self.is_reading, self.count = number, 0, False, 0
        self._unread.clear()
        self._pulls.clear()
        self._receiver.begin(number)

    def used_for(self, made: int) -> int:
        """How many items the worker had taken once it had made that many. It forgets lower counts."""
        pulls = self._pulls
        while pulls and pulls[0][0] < made:
            pulls.popleft()
        return pulls[0][1] if pulls else self.count

    def items(self) -> Iterator[Any]:
        self._note_pull()
        if self.is_reading:
            self._drop_small_rest()
        if not self.is_reading:
            self.connection.send(Go(self._number, self._repeat))
            self.is_reading = True
        unread = self._unread
        while unread or self._receive():
            self.count += 1
            yield unread.popleft()
            self._note_pull()

    def _note_pull(self) -> None:
        made = self._made()
        if not self._pulls or self._pulls[-1][0] != made:
            self._pulls.append((made, self.count))

    def _drop_small_rest(self) -> None:
        """A reader such as `zip` may stop just before the end. A long rest may never end, so it is kept."""
        while len(self._unread) <= _SMALL_REST:
            if not self._receive():
                self.count += len(self._unread)
                self._unread.clear()
                return
        self._warn(_GOES_ON)

    def _receive(self) -> bool:
        """Wait for more items. False at the end of the dispatcher's reading."""
        held = len(self._unread)
        while len(self._unread) == held:
            while not self._receiver.arrived:
                if self.connection.closed:
                    raise WorkerError("The dispatching process has gone.")
                connections.wait([self.connection], None)
                for message in self.connection.receive():
                    self._receiver.accept(message)
            message = self._receiver.arrived.popleft()
            if not isinstance(message, End):
                self._unread += self._receiver.open(message, self._delivered)
            elif message.failure:
                self._receiver.arrived.appendleft(message)  # For a stage that catches it and reads again.
                raise rebuild(message.failure)
            else:
                self._repeat, self.is_reading = self._repeat + 1, False
                return False
        return True


class Worker(Producer):
    """One stream of a worker process."""

    role = "worker"

    def __init__(self, name: str, job: Job, main: Line, peers: list[Connection], window: Window) -> None:
        super().__init__(name, job, main, [Sender(main, window, name, job.options.probe)])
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

    def skip(self, message: SkipTo) -> int | None:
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


class SavedMainStream(Worker):
    """What a saved rank without workers ran in its main process, sharded and seeded as it was there."""

    role = "main"

    def prepare(self) -> DataPipe:
        pipe: DataPipe = self.job.pipe
        for handle in handles_in(pipe):
            separate_file_offsets(handle.dataset)
        if self.job.saved_services > 1:  # The second is an in-process one.
            pipe = OPERATIONS.shard_for_worker(pipe, self.job.info, None)
        return pipe

    def reset(self, pipe: DataPipe, seeds: Any, iter_reset_fn: Any) -> DataPipe:
        for _ in range(self.job.saved_services):  # Each of them seeded the stages again.
            OPERATIONS.seed_graph(pipe, seeds)
        restore_global_states(seeded_states(str(seeds.generate_seed())))
        return call_hook("iter_reset_fn", iter_reset_fn, pipe)

    def new_reshuffles(self) -> Reshuffles:
        return Reshuffles(derive=True)

    def marked(self, mark: Mark) -> None:
        super().marked(mark._replace(first_draws=self.stream.first_draws()))


BACKLOG_WARNING_BYTES = 1 << 30
_NO_SKIPS = (
    "it comes before sharding_round_robin_dispatch, which would deal every later sample to another worker. "
    "Move the stage after it"
)


class Dispatcher(Producer):
    """Reads the branch that cannot be replicated, and deals its items to the workers in turn.

    It reads on while any worker has room, because the main process may be waiting for that worker. The items
    of a worker that takes fewer queue up meanwhile, on disk once they are many.
    """

    role = "dispatcher"

    def __init__(self, name: str, job: Job, main: Line, peers: list[Connection], window: Window) -> None:
        senders = [Sender(peer, window, name, job.options.probe) for peer in peers]
        super().__init__(name, job, main, senders, _NO_SKIPS)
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
