"""One stream in a child process: read its pipeline into senders, and obey the main process."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safeloader.channel.chunks import Sender, Unsendable, Window
from safeloader.channel.connection import Connection, Line
from safeloader.channel.failures import Failure, capture
from safeloader.channel.messages import (
    Begin,
    Control,
    Done,
    LeftOut,
    Marked,
    Noted,
    Progressed,
    Reseed,
    Settle,
    Settled,
    SkipTo,
    Warned,
)
from safeloader.engine import skips
from safeloader.engine.hooks import tell_stages
from safeloader.engine.marks import Counters, Leaving, Mark, Opened
from safeloader.engine.origins import Mixed
from safeloader.engine.reshuffles import Reshuffles
from safeloader.engine.runner import Runner, Started, Stream
from safeloader.engine.taps import Sampled
from safeloader.graph.model import searching_once
from safeloader.options import Options
from safeloader.upstream.api import DataPipe, WorkerInfo

_MOST_UNREPORTED = 256
DISPATCH_WINDOW = Window(4)


@dataclass(frozen=True)
class Job:
    """What a stream is started with."""

    pipe: Any
    info: WorkerInfo
    init_fn: Any
    reset_fn: Any
    options: Options
    shared: tuple[object, ...] = ()  # What streams in one process do not copy for themselves.
    saved_services: int = 0  # For a `SavedMainStream`: how many services its rank had.


class Producer:
    """What a worker and the dispatcher have in common. It is also the listener of their stream."""

    role: str  # As `Runner` takes it.
    seeks = False

    def __init__(
        self,
        name: str,
        job: Job,
        main: Line,
        senders: list[Sender],
        refusal: str | None = None,
    ) -> None:
        self.name = name
        self.job = job
        self.main = main
        self.senders = senders
        self.number = -1
        self.running = False
        self._pipe: DataPipe = job.pipe  # As it is in this epoch.
        self._base: DataPipe | None = None
        self._runner = Runner(self.role, job.options, self, refusal=refusal)
        self._skips = self._skipped_at = 0  # Since the last item, and the count of items then.
        self.has_garbage = False
        self._paused = False
        self._opened: list[Opened] = []  # They wait for the next chunk, since files may be tiny.
        self._counters: list[Counters] = []
        self._sampled: list[Sampled] = []
        self._mixed: list[Mixed] = []
        self._reporting = main.connection.sending  # A second lock could be taken in either order.
        for sender in senders:
            sender.before_chunk = self._send_notes

    def prepare(self) -> DataPipe:
        """The pipe to read, made once."""
        raise NotImplementedError

    def reset(self, pipe: DataPipe, seeds: Any, iter_reset_fn: Any) -> DataPipe:
        raise NotImplementedError

    def new_reshuffles(self) -> Reshuffles:
        return Reshuffles()

    def produce(self) -> bool:
        """Put items until a chunk goes out. False at the end of the pass."""
        raise NotImplementedError

    def handle(self, message: Any, connection: Connection) -> None:
        raise NotImplementedError

    @property
    def stream(self) -> Stream:
        assert self._runner.stream is not None
        return self._runner.stream

    def marked(self, mark: Mark) -> None:
        self._send_notes()
        self.main.send(Marked(self.number, mark))

    def opened(self, opened: Opened) -> None:
        with self._reporting:
            self._opened.append(opened)
        if len(self._opened) >= _MOST_UNREPORTED:  # A filter or a replay may send no chunk for long.
            self._send_notes()

    def sampled(self, sampled: Sampled) -> None:
        with self._reporting:
            self._sampled.append(sampled)
        if len(self._sampled) >= _MOST_UNREPORTED:
            self._send_notes()

    def mixed(self, news: Mixed) -> None:
        with self._reporting:
            self._mixed.append(news)
        if not self.running:  # After a seek, the next chunk may be far off.
            self._send_notes()

    def counted(self) -> None:
        counters = self.stream.counters()
        with self._reporting:
            self._counters.append(counters)

    def skipped(self, skip: skips.Skip, error: Exception) -> None:
        self.main.send(LeftOut(self.number, skip, capture(error, self.name)))
        self._skips = 1 + self._skips if skip.before_item == self._skipped_at else 1
        self._skipped_at = skip.before_item
        if self._skips > self.job.options.max_skipped:  # The loader counts them only when an item comes.
            raise error

    def progressed(self, count: int) -> None:
        self.main.send(Progressed(self.number, count))

    def warn(self, message: str) -> None:
        self.main.send(Warned(self.number, message))

    def delivered(self) -> int:
        return sum(sender.delivered for sender in self.senders)

    def can_produce(self) -> bool:
        return self.running and not self._paused and any(sender.has_room for sender in self.senders)

    def make_chunk(self) -> None:
        with self.failures_end_the_pass():
            if not self.produce():
                self.finish()

    def close(self) -> None:
        if self._runner.stream:
            self.stream.close(0)

    @contextlib.contextmanager
    def failures_end_the_pass(self) -> Iterator[None]:
        try:
            yield
        except Unsendable as error:
            self.finish(error.failure)
        except SystemExit:
            raise
        except BaseException as error:
            self.finish(capture(error, self.name))

    def finish(self, failure: Failure | None = None) -> None:
        self.running, self.has_garbage = False, True
        for sender in self.senders:
            sender.end(failure)

    def begin(self, message: Begin) -> Started | None:
        self.running = self.has_garbage = False
        self.number = message.number
        for sender in self.senders:
            sender.begin(message.number)
        if message.seeds is None:
            self.stream.read_again(0)
            return None
        self._skips = 0
        if self._base is None:
            self._base = self._pipe = self.prepare()
        self._runner.before_seeding(self._pipe)
        self._opened, self._counters, self._sampled, self._mixed = [], [], [], []
        self._pipe = self.reset(self._base, message.seeds, _function(message.iter_reset_fn))
        return self._runner.start(
            self._pipe,
            message.epoch,
            message.bookmark,
            message.reseeding,
            message.peers,
            seeks=self.seeks,
            new_reshuffles=self.new_reshuffles,
        )

    def settle(self, leaving: Leaving) -> Settled:
        self.running = False
        return Settled(self.stream.leave(leaving), self.stream.depends_on_taken)

    def skip(self, message: SkipTo) -> int | None:
        """None if there is no answer to give."""
        raise NotImplementedError

    def obey(self, message: Any, connection: Connection) -> None:
        if not isinstance(message, Begin | Reseed | Settle | Control | SkipTo):
            self.handle(message, connection)
            return
        result: object = None
        try:
            if isinstance(message, Begin):
                with searching_once():
                    result = self.begin(message)
            elif isinstance(message, Reseed):
                result = self._runner.reseed(message.reseeding)
            elif isinstance(message, Settle):
                result = self.settle(message.leaving)
            elif isinstance(message, Control):
                self._control(message)
            elif (result := self.skip(message)) is None:
                return
        except Exception as error:
            self.main.send(Done(self.number, capture(error, self.name)))
        else:
            self.main.send(Done(self.number, None, result))

    def _control(self, message: Control) -> None:
        if message.action != "limit":
            self._paused = message.action == "pause"
            tell_stages(self._pipe, message.action)
        if message.function is not None:
            _function(message.function)(self._pipe, *message.arguments)

    def _send_notes(self) -> None:
        with self._reporting:
            if self._opened or self._counters or self._sampled or self._mixed:
                self.main.send(Noted(self.number, self._opened, self._counters, self._sampled, self._mixed))
                self._opened, self._counters, self._sampled, self._mixed = [], [], [], []


def _function(pickled: bytes | None) -> Any:
    return None if pickled is None else pickle.loads(pickled)
