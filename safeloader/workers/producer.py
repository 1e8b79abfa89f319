"""The loop of a child process: read the pipeline into senders, and obey the main process."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safeloader.channel import connection as connections
from safeloader.channel.connection import Connection
from safeloader.channel.failures import Failure, capture
from safeloader.channel.messages import Begin, Carried, Control, Done, Reseed, Stop
from safeloader.channel.sender import Sender, Unsendable, Window
from safeloader.execution.cross_epoch_state import Watch
from safeloader.execution.hooks import tell_stages
from safeloader.execution.mixtures import Mixtures
from safeloader.execution.prefetchers import shield_prefetchers, stop_prefetchers
from safeloader.plan.links import searching_once
from safeloader.plan.model import build_graph
from safeloader.upstream.api import DataPipe, WorkerInfo

_STRANDED_SECONDS = 0.02
DISPATCH_WINDOW = Window(4)


@dataclass(frozen=True)
class Job:
    pipe: Any
    info: WorkerInfo
    init_fn: Any
    reset_fn: Any


class Producer:
    def __init__(self, name: str, job: Job, main: Connection, senders: list[Sender]) -> None:
        self.name = name
        self.job = job
        self.main = main
        self.senders = senders
        self.number = -1
        self.running = False
        self._pipe: DataPipe = job.pipe  # As it is in this epoch.
        self._stages: list[DataPipe] = []
        self._base: DataPipe | None = None
        self._items: Iterator[Any] | None = None
        self._watch: Watch | None = None
        self._mixtures = Mixtures()
        self._unchecked = False
        self._paused = False
        self._busy = threading.Event()

    def prepare(self) -> DataPipe:
        """The pipe to read, made once."""
        raise NotImplementedError

    def reset(self, pipe: DataPipe, seeds: Any, iter_reset_fn: Any) -> DataPipe:
        raise NotImplementedError

    def produce(self) -> bool:
        """Put items until a chunk goes out. False at the end of the pass."""
        raise NotImplementedError

    def handle(self, message: Any, connection: Connection) -> None:
        raise NotImplementedError

    @property
    def items(self) -> Iterator[Any]:
        if self._items is None:
            self._items = iter(self._pipe)
        return self._items

    def serve(self) -> None:
        threading.Thread(target=self._free_stranded_items, name="safeloader-flush", daemon=True).start()
        listening = list({self.main, *(sender.connection for sender in self.senders)})
        while not self.main.closed:
            can_produce = self._can_produce()
            if can_produce:
                self._busy.set()
                with self.failures_end_the_pass():
                    if not self.produce():
                        self.finish()
                can_produce = self._can_produce()
            if not can_produce:
                self._busy.clear()
                for sender in self.senders:
                    sender.flush()
            ready = connections.wait(listening, 0 if can_produce else None)
            for connection in listening:
                for message in connection.receive() if connection.socket.fileno() in ready else ():
                    if isinstance(message, Stop):
                        self.close_pass()
                        return
                    self._obey(message, connection)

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
        self.running = False
        self._report_carried(ended=failure is None)
        for sender in self.senders:
            sender.end(failure)

    def close_pass(self) -> None:
        items, self._items = self._items, None
        self.running = False
        if items is not None:
            # The pass is over for its reader, who has no use for an error from its clean-up.
            with contextlib.suppress(Exception):
                getattr(items, "close", lambda: None)()
                stop_prefetchers(self._stages)

    def begin(self, message: Begin) -> None:
        self.close_pass()
        self._report_carried(ended=False)
        self.number = message.number
        for sender in self.senders:
            sender.begin(message.number)
        if self._base is None or self._watch is None:
            self._base = self.prepare()
            self._watch = Watch(self._base)
            self._mixtures = Mixtures(stage.pipe for stage in build_graph(self._base).stages)
        if message.seeds is not None:
            self._watch.before_seeding()
            self._mixtures.before_seeding()
            pipe = self.reset(self._base, message.seeds, _function(message.iter_reset_fn))
            if pipe is not self._pipe or not self._stages:
                self._pipe, self._stages = pipe, [stage.pipe for stage in build_graph(pipe).stages]
                shield_prefetchers(self._stages)
            self._watch.after_seeding()
            self._mixtures.after_seeding()
            if message.mixture_seed:
                self._mixtures.reseed(message.mixture_seed)
        self._unchecked = True

    def _obey(self, message: Any, connection: Connection) -> None:
        if not isinstance(message, Begin | Reseed | Control):
            self.handle(message, connection)
            return
        try:
            if isinstance(message, Begin):
                with searching_once():
                    self.begin(message)
            elif isinstance(message, Reseed):
                self._mixtures.reseed(message.mixture_seed)
            else:
                self._control(message)
        except Exception as error:
            self.main.send(Done(self.number, capture(error, self.name)))
        else:
            self.main.send(Done(self.number, None, self._mixtures.positions))

    def _control(self, message: Control) -> None:
        if message.action != "limit":
            self._paused = message.action == "pause"
            tell_stages(self._pipe, message.action)
        if message.function is not None:
            _function(message.function)(self._pipe, *message.arguments)

    def _report_carried(self, ended: bool) -> None:
        if self._unchecked and self._watch and (what := self._watch.changed()):
            self.main.send(Carried(self.number, what, ended))
        self._unchecked = False

    def _can_produce(self) -> bool:
        return self.running and not self._paused and any(sender.has_room for sender in self.senders)

    def _free_stranded_items(self) -> None:
        while self._busy.wait():
            time.sleep(_STRANDED_SECONDS)
            # It sleeps through a stall, where a thread that runs could crash the dump of the stacks.
            self._busy.clear()
            for sender in self.senders:
                if sender.flush_stranded():
                    self._busy.set()


def _function(pickled: bytes | None) -> Any:
    return None if pickled is None else pickle.loads(pickled)
